"""A workload's first step. Unlike in `doctor`, blocks take many tiles and streams overlap."""

import gc
from collections.abc import Iterator

import numpy as np

from benchmarks.acceptance.checks import Failed
from benchmarks.acceptance.checks.steps import engine_on_gpu
from benchmarks.acceptance.runner import Figures

MIN_SCALE = 0.2  # a scale that starts at zero would hide its branch's gradients
# At a random start, rounding alone moves a deep network's gradient by tens of percent. So a tier's
# error is judged by that of the mma kernels without folded norms, with this much to spare.
TIMES, PLUS = 1.25, 0.01
PERCENTILES = 50, 85


def step(network: str, tier: str) -> Iterator[Figures]:
    exact = _update(network, "plain")
    ours, again = _update(network, tier), _update(network, tier)
    simpler = _update(network, "mma" if tier == "wgmma" else tier, folds=False)
    errors, expected = _errors(ours, exact), _errors(simpler, exact)
    yield {"errors": errors.round(3).tolist(), "of_mma_unfolded": expected.round(3).tolist()}
    if not (errors <= TIMES * expected + PLUS).all():
        raise Failed("the update is further from fp32's than rounding explains")
    if not all(map(np.array_equal, ours, again)):
        raise Failed("the same step gave other weights the second time")


def _errors(update: list[np.ndarray], exact: list[np.ndarray]) -> np.ndarray:
    """Percentiles of the tensors' relative errors. The worst are of gradients that cancel to 0."""
    norm = np.linalg.norm
    errors = [norm(a - b) / norm(b) for a, b in zip(update, exact, strict=True) if b.any()]
    return np.percentile(np.array(errors or [np.nan], float), PERCENTILES)


def _update(network: str, tier: str, folds: bool = True) -> list[np.ndarray]:
    """The change in every trained parameter."""
    gc.collect()  # frees the last engine's memory
    loaded, _ = engine_on_gpu(network, tier, folds)
    engine, before = loaded.engine, loaded.download()()
    trained = sorted(engine.lr_schedule.trainable(0))
    for name in trained:
        if name.endswith(("weight", "gamma")) and before[name].ndim == 1:
            before[name] = np.maximum(before[name], MIN_SCALE)
    engine.state.upload(loaded.backend, before)
    loaded.queue(0, range(1)).results()
    after = loaded.download()()
    return [after[name] - before[name] for name in trained]
