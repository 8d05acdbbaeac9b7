"""A workload's first step. Unlike in `doctor`, blocks take many tiles and streams overlap."""

import gc
from collections.abc import Iterator

import numpy as np

from benchmarks.acceptance.checks import Failed
from benchmarks.acceptance.checks.steps import engine_on_gpu
from benchmarks.acceptance.runner import Figures

LEAST_SCALE = 0.2  # a scale that starts at zero would hide its branch's gradients
# At a random start, rounding alone moves a deep network's gradient by tens of percent. So a tier's
# error is judged by that of the mma kernels without folded norms, with this much to spare.
TIMES, PLUS = 1.25, 0.01


def step(network: str, tier: str) -> Iterator[Figures]:
    exact = _update(network, "plain")
    ours, again = _update(network, tier), _update(network, tier)
    simpler = _update(network, "mma" if tier == "wgmma" else tier, folds=False)
    error, expected = (
        float(np.linalg.norm(each - exact) / np.linalg.norm(exact)) for each in (ours, simpler)
    )
    yield {"error": error, "error_of_mma_unfolded": expected}
    if not error <= TIMES * expected + PLUS:
        raise Failed(
            f"the update is {error:.1%} from fp32's, where rounding explains {expected:.1%}"
        )
    if not np.array_equal(ours, again):
        raise Failed("the same step gave other weights the second time")


def _update(network: str, tier: str, folds: bool = True) -> np.ndarray:
    """The change in every trained parameter, as one vector."""
    gc.collect()  # frees the last engine's memory
    loaded, _ = engine_on_gpu(network, tier, folds)
    engine, before = loaded.engine, loaded.download()()
    trained = sorted(engine.lr_schedule.trainable(0))
    for name in trained:
        if name.endswith(("weight", "gamma")) and before[name].ndim == 1:
            before[name] = np.maximum(before[name], LEAST_SCALE)
    engine.state.upload(loaded.backend, before)
    loaded.queue(0, range(1)).results()
    after = loaded.download()()
    return np.concatenate([(after[name] - before[name]).ravel() for name in trained], dtype=float)
