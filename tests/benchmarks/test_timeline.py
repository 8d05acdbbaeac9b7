import pkgutil

from benchmarks import timeline


def test_every_stage_names_a_function():
    """The timeline passes over a missing one, so a rename would otherwise go unnoticed."""
    names = [f"{module}:{name}" for module, each in timeline.STAGES.items() for name in each]
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
