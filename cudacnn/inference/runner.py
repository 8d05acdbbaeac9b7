"""Keeps a trained network on a device, with plans for the batches that it is asked for."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudacnn.inference.activation_maps import ActivationMap
from cudacnn.inference.evaluator import EvaluationPlan, Evaluator, even_batch
from cudacnn.kernels.backend import Backend
from cudacnn.layers import Network
from cudacnn.layers.plan import State
from cudacnn.pipeline.image_store import Streamed
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.system.devices import in_fp32

SMALL_GPU_BATCH = 16  # for a few images, where latency matters
FEW_ON_CPU = 8  # fewer images go one at a time, since a new plan costs more than a batch saves
SPARE_SHARE = 0.25  # of a batch may be empty, if that spares a new plan
MEMORY_SHARE = 0.5  # of what is free; on the CPU, decoding needs the rest
KEPT_COPIES = 4  # of a batch's kept outputs: two are queued, one is joined, and the caller has one

Layers = tuple[str, ...]  # whose outputs a plan keeps


class _Turns:
    """Threads take turns on the device, though they decode their images in parallel.

    A plan has one set of buffers, and models share the device's compiler and allocator.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runner: Runner | None = None

    @contextlib.contextmanager
    def take(self, runner: "Runner") -> Iterator[None]:
        with self._lock:
            self._runner = runner
            try:
                yield
            finally:
                self._runner = None

    def after_fork(self) -> None:
        """Drops the plans of the thread whose turn it was, since the child lacks that thread."""
        if self._runner:
            self._runner.use(self._runner.backend)
        self._lock, self._runner = threading.Lock(), None


turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns.after_fork)


class Runner:
    """The weights go to the device when they are first needed, which a report may never do."""

    def __init__(
        self,
        network: Network,
        arrays: Mapping[str, np.ndarray],
        transform: InputTransform,
        multilabel: bool,
        backend: Backend,
        state: State | None,
    ) -> None:
        self._network, self._arrays = network, arrays
        self._transform, self._multilabel = transform, multilabel
        self.use(backend, state)

    def use(self, backend: Backend, state: State | None = None) -> None:
        """Starts afresh on that back end. `state` spares an upload, if it holds the weights."""
        self.backend, self._state = backend, state
        self.evaluators: dict[tuple[int, Layers], Evaluator] = {}
        self._activation_map: ActivationMap | None = None

    @property
    def activation_map(self) -> ActivationMap:
        if not self._activation_map:
            self._activation_map = ActivationMap(self._network, self._arrays, self.backend)
        return self._activation_map

    def batch_for(self, count: int, most: int, keep: Layers) -> int:
        """The batch size for so many images. A GPU gets only two, as each may need new kernels."""
        if not self.backend.is_cpu:
            return min(SMALL_GPU_BATCH, most) if count <= 2 * SMALL_GPU_BATCH else most
        wanted = even_batch(count, most)
        for size, kept in list(self.evaluators):
            if kept == keep and (1 - SPARE_SHARE) * size <= wanted <= size <= most:
                return size
        return 1 if count < FEW_ON_CPU else wanted

    def run(
        self,
        images: np.ndarray,
        batch: int,
        keep: Layers,
        work: Callable[[Evaluator], Sequence[np.ndarray]],
    ) -> Sequence[np.ndarray]:
        """Calls `work` in this thread's turn. If its results overflow fp16, it is called in fp32.

        A model that was trained in another precision may have activations past fp16's range.
        """
        with turns.take(self):
            results = work(self._evaluator(images, batch, keep))
            if self.backend.precision == "fp16" and not all(np.isfinite(r).all() for r in results):
                self.use(in_fp32(self.backend))
                results = work(self._evaluator(images, batch, keep))
        return results

    def _evaluator(self, images: np.ndarray, size: int, keep: Layers) -> Evaluator:
        if (size, keep) not in self.evaluators:
            # Each purpose keeps a plan for a few images and one for many. --explain has two.
            small = 1 if self.backend.is_cpu else SMALL_GPU_BATCH
            for other, kept in list(self.evaluators):
                if kept == keep and small not in (size, other):
                    del self.evaluators[other, kept]
            self.evaluators[size, keep] = self._evaluator_that_fits(images, size, keep)
        evaluator = self.evaluators[size, keep]
        evaluator.plan.store.images = images
        return evaluator

    def _evaluator_that_fits(self, images: np.ndarray, batch: int, keep: Layers) -> Evaluator:
        """Halves the batch until the plan fits in memory, which changes no result."""
        backend, state = self.backend, self._state or State(self._network, self.backend.precision)
        room = MEMORY_SHARE * backend.free_bytes()

        def upload() -> None:
            state.upload(backend, self._arrays)
            self._state = state

        with ThreadPoolExecutor(1) as thread:
            # Uploading is mostly copying, which frees the GIL for planning.
            wait = (lambda: None) if self._state else thread.submit(upload).result
            while True:
                plan = EvaluationPlan(state, self._transform, Streamed(images, batch), batch, keep)
                read = KEPT_COPIES * 4 * sum(each.size for each in plan.features)
                if batch == 1 or backend.footprint(plan.programs) + read <= room:
                    break
                batch //= 2
            prepare, forward = backend.load(plan.programs, meanwhile=wait)
        prepare()  # once, since the weights never change
        return Evaluator(plan, backend, [lambda: None, forward], self._multilabel)
