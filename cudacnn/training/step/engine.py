"""A config's plan: the programs of each phase of a run, and the buffers that feed them."""

import math

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.inference.evaluator import EvaluationPlan, even_batch, step_source
from cudacnn.kernels.backend import Precision
from cudacnn.kernels.ops import Program
from cudacnn.layers.plan import Phase, State, StepOptions, TrainingPlan
from cudacnn.pipeline.image_store import ImageStore, Resident, Streamed
from cudacnn.pipeline.network import build_network, shrunk_networks
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.system.process_group import SINGLE_PROCESS, ProcessGroup
from cudacnn.training.step.batches import Batches
from cudacnn.training.step.features import FeatureCache
from cudacnn.training.step.feeds import Feed, plan_caches
from cudacnn.training.step.lr_schedule import LrSchedule

MAX_CHUNK_STEPS = 256  # steps that the host queues at once
CHUNK_IMAGES = 32_768
CHUNK_BYTES = 64 << 20  # of streamed images
FP32_CHUNK_BYTES = 8 << 20  # a CPU or a slow GPU gains nothing from larger buffers


class Engine:
    """Plans a run's steps, and allocates nothing. A `LoadedEngine` runs it on a device.

    With `streams`, images go to the device a chunk at a time, and otherwise they all stay there.
    `memory_bound` is that of `StepOptions`, and is false for a CPU.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        precision: Precision,
        streams: bool,
        world: ProcessGroup = SINGLE_PROCESS,
        memory_bound: bool = True,
    ) -> None:
        train, images = config.train, dataset.train.images
        self.world, self.transform = world, InputTransform(dataset.preprocessing, config.augment)
        self.network = build_network(config, self.transform, len(dataset.classes))
        networks = shrunk_networks(config, self.transform, self.network)
        self.lr_schedule = lr_schedule = LrSchedule(config, self.network, len(dataset.train))
        self.batches = Batches(config, dataset, self.transform, lr_schedule, world.rank, world.size)
        self.state = State(
            self.network,
            precision,
            lr_schedule.optimizer_specs,
            bool(train.average),
            lr_schedule.steps,
            lr_schedule.batch,
        )

        size, views = self.batches.size, 2 if config.augment.mixes else 1
        caches = plan_caches(config, dataset, self.transform, self.state, lr_schedule, size)
        tables = {cache: cache.placeholder if cache else images for cache in caches.values()}
        images_per_step = size * train.accumulate * views
        row_bytes = max(table[0].nbytes for table in tables.values())
        max_bytes = FP32_CHUNK_BYTES if precision == "fp32" else CHUNK_BYTES
        max_images = min(CHUNK_IMAGES, max_bytes // row_bytes) if streams else CHUNK_IMAGES
        max_steps = min(MAX_CHUNK_STEPS, lr_schedule.steps)
        self.max_chunk_steps = max(min(max_steps, max_images // images_per_step), 1)
        capacity = self.max_chunk_steps * images_per_step
        self.feeds = {
            cache: self._plan_feed(
                dataset, Streamed(table, capacity) if streams else Resident(table), cache
            )
            for cache, table in tables.items()
        }
        self.feed_of_phase = {start: self.feeds[cache] for start, cache in caches.items()}
        options = StepOptions(
            batch=size,
            slots=2 * self.max_chunk_steps * train.accumulate,
            views=views,
            view_type=self.transform.view_type,
            ranks=world.size,
            accumulates=train.accumulate > 1,
            smoothing=train.label_smoothing,
            target_table=self.batches.target_table,
            multilabel=config.data.multilabel,
            clip=train.clip,
            beta2=train.beta2,
            muon_iterations=train.muon.iterations,
            memory_bound=memory_bound,
        )
        self.plan = TrainingPlan(self.state, self.feed_of_phase[0].source, options)
        self.phases = {
            start: self.plan.phase(
                lr_schedule.trainable(start), feed.source, networks[lr_schedule.input_size(start)]
            )
            for start, feed in self.feed_of_phase.items()
        }
        self.validations = [feed.validation for feed in self.feeds.values() if feed.validation]
        self.repeated: list[Program] = [
            *(program for p in self.phases.values() for program in (p.prepare, p.step, p.update)),
            *(program for validation in self.validations for program in validation.programs),
        ]
        self.programs = self.repeated + [p for cache in self.caches for p in cache.plan.programs]

    def _plan_feed(self, dataset: Dataset, store: ImageStore, cache: FeatureCache | None) -> Feed:
        source = step_source(self.transform, store, cache.trunk if cache else None, training=True)
        if not (validation := dataset.validation):
            return Feed(store, source, cache, None, np.zeros(0, int))
        if cache and cache.rows.validation.size:
            table, rows, trunk = cache.placeholder, cache.rows.validation, cache.trunk
        else:
            table, rows, trunk = validation.images, validation.rows, None
        batch = even_batch(math.ceil(len(validation) / self.world.size), self.batches.size)
        is_shared = isinstance(store, Resident) and table is store.images
        own_store = store if is_shared else Streamed(table, batch)
        plan = EvaluationPlan(self.state, self.transform, own_store, batch, cached=trunk)
        return Feed(store, source, cache, plan, rows)

    @property
    def caches(self) -> list[FeatureCache]:
        return [cache for cache in self.feeds if cache]

    @property
    def last_phase(self) -> Phase:
        return self.phases[self.lr_schedule.phase_starts[-1]]
