"""A config's plan on a device: its programs, and the queue of their steps."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.inference.evaluator import Evaluator, even_batch
from cudacnn.kernels.backend import Backend, Precision
from cudacnn.kernels.ops import Program
from cudacnn.layers.plan import CachedFeatures, Phase, State, StepOptions, TrainingPlan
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

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class StepChunk:
    """Queued steps. `results` waits for them, and gives steps x (mean loss, correct count)."""

    steps: range
    results: Callable[[], np.ndarray]
    feed_seconds: float


class Engine:
    """The constructor only plans. Nothing is allocated on the device before `load`."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        precision: Precision,
        streams: bool,
        world: ProcessGroup = SINGLE_PROCESS,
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
        self._views = self.batches.empty_views(capacity // views)
        self.feeds = {
            cache: self._plan_feed(
                dataset, Streamed(table, capacity) if streams else Resident(table), cache
            )
            for cache, table in tables.items()
        }
        self._feed_of_phase = {start: self.feeds[cache] for start, cache in caches.items()}
        self.feed = self._feed_of_phase[0]  # of the phase that is running
        options = StepOptions(
            batch=size,
            slots=2 * self.max_chunk_steps * train.accumulate,
            views=views,
            view_type=self.transform.view_type,
            ranks=world.size,
            accumulates=train.accumulate > 1,
            smoothing=train.label_smoothing,
            clip=train.clip,
            beta2=train.beta2,
            muon_iterations=train.muon.iterations,
        )
        self.plan = TrainingPlan(self.state, self.feed.source, options)
        self.phases = {
            start: self.plan.phase(
                lr_schedule.trainable(start), feed.source, networks[lr_schedule.input_size(start)]
            )
            for start, feed in self._feed_of_phase.items()
        }
        self._evaluators = [feed.evaluator for feed in self.feeds.values() if feed.evaluator]
        self._repeated: list[Program] = [
            *(program for p in self.phases.values() for program in (p.prepare, p.step, p.update)),
            *(program for evaluator in self._evaluators for program in evaluator.programs),
        ]
        self.programs = self._repeated + [p for cache in self.caches for p in cache.programs]

    def _plan_feed(self, dataset: Dataset, store: ImageStore, cache: FeatureCache | None) -> Feed:
        source = (
            CachedFeatures(cache.trunk, store.tensor)
            if cache
            else self.transform.source(store.tensor, training=True)
        )
        if not (validation := dataset.validation):
            return Feed(store, source, cache, None, np.zeros(0, int))
        if cache and cache.rows.validation.size:
            table, rows, trunk = cache.placeholder, cache.rows.validation, cache.trunk
        else:
            table, rows, trunk = validation.images, validation.rows, None
        batch = even_batch(math.ceil(len(validation) / self.world.size), self.batches.size)
        is_shared = isinstance(store, Resident) and table is store.images
        own_store = store if is_shared else Streamed(table, batch)
        evaluator = Evaluator(self.state, self.transform, own_store, batch, cached=trunk)
        return Feed(store, source, cache, evaluator, rows)

    @property
    def caches(self) -> list[FeatureCache]:
        return [cache for cache in self.feeds if cache]

    @property
    def store(self) -> ImageStore:
        return self.feed.store

    @property
    def evaluator(self) -> Evaluator | None:
        return self.feed.evaluator

    @property
    def last_phase(self) -> Phase:
        return self.phases[self.lr_schedule.phase_starts[-1]]

    def load(self, backend: Backend, arrays: Arrays | Future[Arrays]) -> None:
        """The initial `arrays` are needed last, so another thread may still be drawing them."""

        def upload() -> None:
            if None in self.feeds:
                self.feeds[None].store.preload(backend)
            self._initial = arrays.result() if isinstance(arrays, Future) else arrays
            self.state.upload(backend, self._initial)

        self.backend, self._half = backend, 0
        self._phase: int | None = None
        self._unopened = set(self.caches)
        loaded = iter(backend.load(self._repeated, meanwhile=upload))
        self._loaded = {start: list(itertools.islice(loaded, 3)) for start in self.phases}
        for evaluator in self._evaluators:
            evaluator.bind(backend, list(itertools.islice(loaded, 2)))

    def open_features(self, step: int) -> None:
        """Computes or finds the features of every phase from the one that has this step."""
        current = self.lr_schedule.phase(step).start
        self.feed = self._feed_of_phase[current]
        for start, feed in self._feed_of_phase.items():
            if start >= current and feed.cache and feed.cache in self._unopened:
                self._unopened.remove(feed.cache)
                features = feed.cache.open(self.backend, self._initial, quiet=self.world.rank > 0)
                feed.store.attach(*features)
                if feed.evaluator and feed.cache.rows.validation.size:
                    feed.evaluator.store.attach(*features)

    def download(self) -> Callable[[], Arrays]:
        """As `State.download`. Parameters that never train are not read back."""
        schedule = self.lr_schedule
        trained = set[str]().union(*map(schedule.trainable, schedule.phase_starts))
        frozen = () if self.state.average else self.network.parameters.keys() - trained
        unchanged = {name: np.asarray(self._initial[name], np.float32) for name in frozen}
        return self.state.download(self.backend, unchanged)

    def queue(self, epoch: int, steps: range) -> StepChunk:
        """The steps lie in one phase. At most one earlier chunk may be unfinished."""
        step = epoch * self.lr_schedule.steps + steps.start
        self.open_features(step)
        backend, plan, started = self.backend, self.plan, time.perf_counter()
        self._half ^= 1
        rows = headers, _, views, _ = self.batches.draw(epoch, steps, self._views)
        first = self._half * plan.options.slots // 2
        slots = slice(first, first + len(headers))
        headers["slot"][:, 0] = np.arange(slots.start, slots.stop)
        stored = self.feed.cache.rows.of_training(views) if self.feed.cache else views["image"]
        views["image"] = self.store.place(backend, stored, self._half)
        for queue, records in zip(plan.queues, rows, strict=True):
            backend.write_ahead(queue, records, first)
        feed_seconds = time.perf_counter() - started

        one_pass, update = self._enter_phase(step)
        backend.write(plan.cursor, np.array([first], np.int32))
        one_step = [one_pass] * self.batches.passes + [update] * plan.options.accumulates
        for replay in one_step * len(steps):
            replay()
        heads = [backend.read(log, slots) for log in plan.head_logs]
        penalties = [backend.read(log, slots) for log in plan.penalty_logs]
        live = np.arange(plan.options.batch) < headers["live"]

        def results() -> np.ndarray:
            logs = [read() for read in heads]
            terms = [log[..., 0] for log in logs] + [read() for read in penalties]
            losses = np.concatenate(terms, axis=1, dtype=float).sum(1)
            passes = np.stack([losses, (logs[-1][..., 1] * live).sum(1)], 1)
            return passes.reshape(len(steps), -1, 2).sum(1)

        return StepChunk(steps, results, feed_seconds)

    def _enter_phase(self, step: int) -> list[Callable[[], None]]:
        start = self.lr_schedule.phase(step).start
        prepare, *programs = self._loaded[start]
        if self._phase != start:
            if self._phase is not None:
                self.broadcast_statistics()
                self._zero_gradients(
                    self.lr_schedule.trainable(self._phase) - self.lr_schedule.trainable(start)
                )
            self._phase = start
            prepare()
        return programs

    def _zero_gradients(self, names: set[str]) -> None:
        """A newly frozen parameter's stale gradient would count towards the clipped norm."""
        for arena in {self.state.gradients, self.plan.totals}:
            for name, tensor in self.state.by_name(arena).items():
                if name in names:
                    self.backend.write(tensor, np.zeros(tensor.shape, np.float32))

    def broadcast_statistics(self) -> None:
        """Batch norm's running statistics differ by rank, so all take rank 0's, as in DDP."""
        if self.world.size == 1:
            return
        names = [name for name, p in self.network.parameters.items() if p.kind == "statistic"]
        tensors = [w.full[name] for w in (self.state.trained, self.state.tested) for name in names]
        reads = [self.backend.read(tensor) for tensor in tensors]
        arrays = self.world.broadcast([read() for read in reads])
        for tensor, array in zip(tensors, arrays, strict=True):
            self.backend.write(tensor, array)
