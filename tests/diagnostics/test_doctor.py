"""`cudacnn doctor` launches all that the recipes do, names each check first, and finds faults."""

import re

import pytest
from msgspec.structs import replace

from benchmarks.counts.cards import CARDS
from cudacnn.cli.doctor import open_tiers
from cudacnn.config import load_config, recipe_names
from cudacnn.data.synthetic import dataset_like
from cudacnn.diagnostics import doctor
from cudacnn.diagnostics.coverage import cost, launches, planned_ops
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.training.step.engine import Engine
from tests.emulator import EmulatedDriver, emulated

MOST_REFERENCE_FLOPS = 2e11  # for a tier: some ten seconds of one core


class WholeSteps(Exception):
    pass


def kernels_and_tiles(program, target):
    return {
        (each.file, type(op).__name__, each.kernel, *re.findall("TILE_.*|STAGES.*", defines))
        for op in program
        for each in launches(op, target)
        for defines in [compiler.Variant.of(each).defines]
    }


def require_coverage(device, monkeypatch):
    """Follows the doctor as far as its whole steps, and returns what it would have launched."""
    launched, costs = set(), []

    def record(program, reference, device, before):
        launched.update(kernels_and_tiles(program, device.target))
        costs.extend(map(cost, program))
        return []

    def announce(name):
        raise WholeSteps

    monkeypatch.setattr(doctor, "compare_operations", record)
    with pytest.raises(WholeSteps):
        list(doctor.check_device(device, announce))
    assert sum(costs) < MOST_REFERENCE_FLOPS
    for config in map(load_config, recipe_names()):
        for program in Engine(config, dataset_like(config.data), device.precision, False).programs:
            assert kernels_and_tiles(program, device.target) - launched == set(), config.name
    return launched


def test_on_an_h100_every_family_of_kernels_is_launched(monkeypatch):
    """A new kernel that no recipe uses needs a layer in diagnostics/rare_kernels.yaml."""
    with emulated(CARDS["h100"]):
        device = open_tiers("cuda", "wgmma")[0]
    files = {file for file, *_ in require_coverage(device, monkeypatch)}
    in_fp16 = planned_ops(load_config(doctor.SMALL_NETWORK), "fp16", 8)  # adds loss scaling
    files |= {file for file, *_ in kernels_and_tiles(in_fp16, CARDS["h100"].target("mma-fp16"))}
    sources = compiler.SOURCES
    assert {path.relative_to(sources).as_posix() for path in sources.rglob("*.cu")} == files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "tier"),
    [("t4", "plain"), ("t4", "mma-fp16"), ("3060", "mma"), ("h100", "mma"), ("5090", "mma")],
)
def test_every_tile_of_every_recipe_is_launched(card, tier, monkeypatch):
    with emulated(CARDS[card]):
        [device] = open_tiers("cuda", tier)
    require_coverage(device, monkeypatch)


def test_a_tier_that_the_card_lacks_is_refused(cli):
    with emulated(CARDS["3060"]):
        assert {device.precision for device in open_tiers("cuda", "plain")} == {"fp32"}
        assert "has no wgmma tier" in cli("doctor", "--tier", "wgmma", status=2).stderr


@pytest.mark.slow
def test_a_fault_in_a_wgmma_kernel_alone_is_found_and_named(cli, monkeypatch):
    """The small network never gets these kernels, so only a recipe's operations can show it."""
    honest = EmulatedDriver.kernel

    def without_its_last_block(driver, module, name, grid, block, *rest):
        takes_tensor_maps = any(type(each).__name__ == "TensorMap" for each in rest[0])
        # A smaller grid may be one row of tiles, which the kernel must have whole to run at all.
        if takes_tensor_maps and "wgrad" in name and grid[0] > 4:
            grid = grid[0] - 1, *grid[1:]
        return honest(driver, module, name, grid, block, *rest)

    monkeypatch.setattr(EmulatedDriver, "kernel", without_its_last_block)
    monkeypatch.setattr(doctor, "planned_configs", lambda: {"cifar10": load_config("cifar10")})
    with emulated(replace(CARDS["h100"], multiprocessors=4)):
        done = cli("doctor", "--tier", "wgmma", status=1)
    *single, whole, _ = done.stdout.splitlines()
    wrong = [line for line in single if "WRONG" in line]
    assert wrong and all(line.startswith("cifar10: ConvWeightGradient") for line in wrong)
    assert "ConvWeightGradient on cuda:0" in done.stderr and whole.startswith("3 whole steps")


@pytest.mark.slow
def test_a_fault_in_programmatic_launch_is_found(cli, monkeypatch):
    honest = EmulatedDriver.graph

    def without_the_update(driver, stream, kernels, nodes):
        count = len(nodes) - (nodes[-1].priority == 0)
        return honest(driver, stream, kernels[:count], nodes[:count])

    monkeypatch.setattr(doctor, "compare_operations", lambda *arguments: [])
    monkeypatch.setattr(doctor, "planned_configs", dict)
    with emulated():
        assert "programmatic launch: error 0.0e+00, ok" in cli("doctor", "--tier", "wgmma").stdout
        monkeypatch.setattr(EmulatedDriver, "graph", without_the_update)
        assert "without programmatic launch" in cli("doctor", "--tier", "wgmma", status=1).stderr


def test_a_check_is_named_before_it_runs(cli, monkeypatch):
    def dies(tensor, found, expected):
        raise OSError("the device is gone")

    monkeypatch.setattr("cudacnn.diagnostics.selftest._error", dies)
    assert re.fullmatch(r"device: .*\n\w+ \S+.*: ", cli("doctor", status=1).stdout)
