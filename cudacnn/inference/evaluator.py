"""Runs a network over images, each exactly once and from every view."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.ops import Program
from cudacnn.layers.plan import CachedFeatures, InferencePlan, State, Trunk
from cudacnn.pipeline.image_store import ImageStore
from cudacnn.pipeline.transforms import InputTransform

Reads = list[list[Callable[[], np.ndarray]]]  # of one batch: views x output tensors


def even_batch(images: int, most: int) -> int:
    """A short last batch costs as much as a full one, so spread the images evenly."""
    return math.ceil(images / math.ceil(images / most)) if images else 1


class Evaluator:
    """Before use, load its `programs` on a back end and pass the results to `bind`.

    `keep` names layers whose outputs are wanted as well as the logits. With `cached`, the
    store holds that trunk's features in place of images.
    """

    def __init__(
        self,
        state: State,
        transform: InputTransform,
        store: ImageStore,
        batch: int,
        keep: Sequence[str] = (),
        cached: Trunk | None = None,
    ) -> None:
        self.store, self.classes = store, state.network.classes
        source = (
            CachedFeatures(cached, store.tensor)
            if cached
            else transform.source(store.tensor, training=False)
        )
        self.plan = InferencePlan(state, source, batch, keep)
        self.programs: list[Program] = [self.plan.prepare, self.plan.forward]

    def bind(self, backend: Backend, loaded: Sequence[Callable[[], None]]) -> None:
        self.backend = backend
        self._prepare, self._forward = loaded

    def outputs(self, rows: np.ndarray, views: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yields each batch's logits by head, then `keep`'s outputs, as views x images x shape."""
        queued = []
        for reads in self._queue_batches(rows, views):
            queued.append(reads)
            if len(queued) == 2:  # the device stays one batch ahead
                yield _collect(queued.pop(0))
        yield from map(_collect, queued)

    def _queue_batches(self, rows: np.ndarray, views: np.ndarray) -> Iterator[Reads]:
        """Queues one more batch each time it is advanced."""
        plan, backend = self.plan, self.backend
        self._prepare()
        batches = [view.repeat(plan.batch)[:, None] for view in views[:, None]]
        for number, start in enumerate(range(0, len(rows), plan.batch)):
            chosen = rows[start : start + plan.batch]
            places = self.store.place(backend, chosen, number % 2)
            if len(chosen) < plan.batch:
                places = np.resize(places, plan.batch)
            reads = []
            for batch in batches:
                batch["image"][:, 0] = places
                backend.write(plan.views, batch)
                self._forward()
                reads.append(
                    [backend.read(t, slice(len(chosen))) for t in plan.logits + plan.features]
                )
            yield reads

    def queue_vote_totals(self, rows: np.ndarray, voting: VotingViews) -> Callable[[], VoteTotals]:
        """Queues every batch, which needs a resident store. The result waits for them."""
        queued = list(self._queue_batches(rows, voting.views))

        def result() -> VoteTotals:
            by_output = zip(*map(_collect, queued), strict=True)
            return self._totals([np.concatenate(batches, axis=1) for batches in by_output], voting)

        return result

    def _totals(self, outputs: list[np.ndarray], voting: VotingViews) -> VoteTotals:
        heads = len(self.plan.logits)
        weights = np.tile(voting.weights, heads)
        logits = np.concatenate(outputs[:heads]).reshape(len(weights), -1, self.classes)
        return VoteTotals.of(logits, weights)

    def vote_totals(
        self, rows: np.ndarray, voting: VotingViews, on_batch: Callable[[int], object] = int
    ) -> VoteTotals:
        parts = [VoteTotals.of(np.zeros((1, 0, self.classes), np.float32), np.ones(1))]
        for outputs in self.outputs(rows, voting.views):
            parts.append(self._totals(outputs, voting))
            on_batch(outputs[0].shape[1])
        return VoteTotals.joined(parts)


def _collect(reads: Reads) -> list[np.ndarray]:
    return [np.array([read() for read in of_tensor]) for of_tensor in zip(*reads, strict=True)]
