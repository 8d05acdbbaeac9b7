"""An engine on a device: its weights, and the queue of its steps."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from msgspec import Struct

from cudacnn.inference.evaluator import Evaluator
from cudacnn.kernels.backend import Backend
from cudacnn.training.step.engine import Engine

Arrays = dict[str, np.ndarray]


class StepChunk(Struct, frozen=True):
    """Queued steps. `results` waits for them, and gives steps x (mean loss, correct count)."""

    steps: range
    results: Callable[[], np.ndarray]
    feed_seconds: float


class LoadedEngine:
    """Queues an engine's steps. Another thread may be drawing `arrays` while the programs load."""

    def __init__(self, engine: Engine, backend: Backend, arrays: Arrays | Future[Arrays]) -> None:
        def upload_what_is_ready() -> None:
            if None in engine.feeds:
                engine.feeds[None].store.preload(backend)
            if not isinstance(arrays, Future):
                engine.state.upload(backend, arrays)

        loaded = iter(backend.load(engine.repeated, meanwhile=upload_what_is_ready))
        if isinstance(arrays, Future):
            engine.state.upload(backend, arrays := arrays.result())
        self._programs = {start: list(itertools.islice(loaded, 3)) for start in engine.phases}
        multilabel = engine.plan.options.multilabel
        self._evaluators = {
            plan: Evaluator(plan, backend, itertools.islice(loaded, 2), multilabel)
            for plan in engine.validations
        }
        self.engine, self.backend, self._initial = engine, backend, arrays
        self.feed = engine.feed_of_phase[0]  # of the phase that is running
        self._phase: int | None = None  # its first step
        self._unopened = set(engine.caches)
        self._half = 0  # of the double buffers, which the last chunk used
        batches = engine.batches
        self._views = batches.empty_views(engine.max_chunk_steps * batches.passes * batches.size)

    @property
    def evaluator(self) -> Evaluator:
        """Validates the phase that is running. The data must have a validation split."""
        assert self.feed.validation
        return self._evaluators[self.feed.validation]

    def open_features(self, step: int) -> None:
        """Computes or finds the features of every phase from the one that has this step."""
        current = self.engine.lr_schedule.phase(step).start
        self.feed = self.engine.feed_of_phase[current]
        for start, feed in self.engine.feed_of_phase.items():
            if start >= current and feed.cache and feed.cache in self._unopened:
                self._unopened.remove(feed.cache)
                quiet = self.engine.world.rank > 0
                features = feed.cache.open(self.backend, self._initial, quiet)
                feed.store.attach(*features)
                if feed.validation and feed.cache.rows.validation.size:
                    feed.validation.store.attach(*features)

    def download(self) -> Callable[[], Arrays]:
        """Queues a copy of the tensors to save, except for parameters that never train."""
        schedule, state = self.engine.lr_schedule, self.engine.state
        trained = set[str]().union(*map(schedule.trainable, schedule.phase_starts))
        frozen = () if state.average else state.network.parameters.keys() - trained
        unchanged = {name: np.asarray(self._initial[name], np.float32) for name in frozen}
        return state.download(self.backend, unchanged)

    def queue(self, epoch: int, steps: range) -> StepChunk:
        """Queues those steps, of one phase. At most one earlier chunk may be unfinished."""
        step = epoch * self.engine.lr_schedule.steps + steps.start
        self.open_features(step)
        backend, plan, started = self.backend, self.engine.plan, time.perf_counter()
        self._half ^= 1
        rows = headers, _, views, _ = self.engine.batches.draw(epoch, steps, self._views)
        first = self._half * plan.options.slots // 2
        slots = slice(first, first + len(headers))
        headers["slot"][:, 0] = np.arange(slots.start, slots.stop)
        stored = self.feed.cache.rows.of_training(views) if self.feed.cache else views["image"]
        views["image"] = self.feed.store.place(backend, stored, self._half)
        for queue, records in zip(plan.queues, rows, strict=True):
            backend.write_ahead(queue, records, first)
        feed_seconds = time.perf_counter() - started

        one_pass, update = self._enter_phase(step)
        backend.write(plan.cursor, np.array([first], np.int32))
        one_step = [one_pass] * self.engine.batches.passes + [update] * plan.options.accumulates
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
        schedule = self.engine.lr_schedule
        start = schedule.phase(step).start
        prepare, *programs = self._programs[start]
        if self._phase != start:
            if self._phase is not None:
                self.broadcast_statistics()
                self._zero_gradients(schedule.trainable(self._phase) - schedule.trainable(start))
            self._phase = start
            prepare()
        return programs

    def _zero_gradients(self, names: set[str]) -> None:
        """A newly frozen parameter's stale gradient would count towards the clipped norm."""
        for arena in {self.engine.state.gradients, self.engine.plan.totals}:
            for name, tensor in self.engine.state.by_name(arena).items():
                if name in names:
                    self.backend.write(tensor, np.zeros(tensor.shape, np.float32))

    def broadcast_statistics(self) -> None:
        """Batch norm's running statistics differ by rank, so all take rank 0's, as in DDP."""
        if self.engine.world.size == 1:
            return
        state = self.engine.state
        names = [name for name, p in state.network.parameters.items() if p.kind == "statistic"]
        tensors = [w.full[name] for w in (state.trained, state.tested) for name in names]
        reads = [self.backend.read(tensor) for tensor in tensors]
        arrays = self.engine.world.broadcast([read() for read in reads])
        for tensor, array in zip(tensors, arrays, strict=True):
            self.backend.write(tensor, array)
