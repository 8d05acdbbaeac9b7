"""Repeats in fp32 the validation images whose activations overflow fp16.

That happens to healthy networks too, while their running statistics lag behind their weights.
"""

import numpy as np

from cudacnn.data import DataSplit
from cudacnn.inference.evaluator import EvaluationPlan, Evaluator
from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.layers.plan import State
from cudacnn.pipeline.image_store import Streamed
from cudacnn.system.devices import in_fp32
from cudacnn.training.checkpoint_writer import Download
from cudacnn.training.step.loaded import LoadedEngine

FP32_BATCH = 8  # small, since training's memory is still in use


def repair_overflows(
    totals: VoteTotals,
    loaded: LoadedEngine,
    split: DataSplit,
    positions: np.ndarray,
    voting: VotingViews,
    download: Download | None,
) -> None:
    """Overwrites the rows of `totals` that overflowed. It has one for each of `positions`.

    `download` gives the weights that were validated. If it is None, the device still holds them.
    """
    engine, overflowed = loaded.engine, ~np.isfinite(totals.probabilities).all(1)
    if engine.state.precision != "fp16" or not overflowed.any():
        return
    backend, state = in_fp32(loaded.backend), State(engine.network, "fp32")
    state.upload(backend, (download or loaded.download())())
    plan = EvaluationPlan(state, engine.transform, Streamed(split.images, FP32_BATCH), FP32_BATCH)
    evaluator = Evaluator(plan, backend, backend.load(plan.programs), totals.multilabel)
    repeated = evaluator.vote_totals(split.rows[positions[overflowed]], voting)
    totals.fields[:, overflowed] = repeated.fields
