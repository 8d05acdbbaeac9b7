"""Decides what each phase of a run starts from: the images, or a frozen trunk's cached features."""

import math

import numpy as np
from msgspec import Struct

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.inference.evaluator import EvaluationPlan
from cudacnn.layers.plan import Source, State, Trunk, frozen_trunk
from cudacnn.pipeline.augmentation import few_views
from cudacnn.pipeline.image_store import ImageStore
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.training.step.features import FeatureCache, FeatureRows
from cudacnn.training.step.lr_schedule import LrSchedule

# A trunk that does less work for each byte of its output is as quick to compute as to read.
MIN_FLOPS_PER_BYTE = 500


class Feed(Struct, frozen=True):
    """What the steps and the validation of some phases read."""

    store: ImageStore
    source: Source
    cache: FeatureCache | None
    validation: EvaluationPlan | None
    validation_rows: np.ndarray  # in that plan's store


def plan_caches(
    config: Config,
    dataset: Dataset,
    transform: InputTransform,
    state: State,
    lr_schedule: LrSchedule,
    batch: int,
) -> dict[int, FeatureCache | None]:
    """Each phase's cache, by the phase's first step. Phases with the same trunk share one."""
    caches: dict[int, FeatureCache | None] = dict.fromkeys(lr_schedule.phase_starts)
    if not config.train.cache_features or (views := few_views(transform)) is None:
        return caches
    trunks = _trunks(state, lr_schedule)
    cached_steps = sum(len(lr_schedule.phase(start)) for start in trunks)
    if len(views) > math.ceil(cached_steps / lr_schedule.steps):  # most would never be drawn
        return caches
    rows = FeatureRows(dataset, transform, views, validates=not config.vote.every)
    cache = None
    for start, trunk in reversed(trunks.items()):  # from the shortest trunk, which comes last
        if not (cache and cache.trunk == trunk):
            cache = FeatureCache(config, state, transform, trunk, rows, cache, batch)
        caches[start] = cache
    return caches


def _trunks(state: State, lr_schedule: LrSchedule) -> dict[int, Trunk]:
    """The trunks that are worth caching. None has a layer that trained in an earlier phase."""
    trunks, changing = {}, set[str]()
    for start in lr_schedule.phase_starts:
        changing |= lr_schedule.trainable(start)
        trunk = frozen_trunk(state.network, changing)
        if trunk and trunk.flops >= MIN_FLOPS_PER_BYTE * 4 * trunk.width:
            trunks[start] = trunk
    return trunks
