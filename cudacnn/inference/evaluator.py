"""Runs a network over images, in batches, from each of their views."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.ops import Program
from cudacnn.layers.plan import CachedFeatures, InferencePlan, Source, State, Trunk
from cudacnn.pipeline.image_store import ImageStore
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.calibration import Calibration

Reads = list[list[Callable[[], np.ndarray]]]  # of one batch: passes x output tensors
# Takes a batch's rows, and the last kept layer's output for their plain view.
OnKept = Callable[[np.ndarray, np.ndarray], None]
Work = TypeVar("Work")


def even_batch(images: int, most: int) -> int:
    """The batch size that spreads the images evenly, since a short batch costs as much as any."""
    return math.ceil(images / math.ceil(images / most)) if images else 1


def one_ahead(queued: Iterable[Work]) -> Iterator[Work]:
    """Yields each piece of work once the next is queued, so the device never waits for the host."""
    pending: list[Work] = []
    for work in queued:
        yield from pending
        pending = [work]
    yield from pending


class EvaluationPlan(InferencePlan):
    """An inference plan that reads a store of images or, with `cached`, of a trunk's features."""

    def __init__(
        self,
        state: State,
        transform: InputTransform,
        store: ImageStore,
        batch: int,
        keep: Sequence[str] = (),
        cached: Trunk | None = None,
        trunk: Trunk | None = None,
    ) -> None:
        source = step_source(transform, store, cached, training=False)
        super().__init__(state, source, batch, keep, trunk=trunk)
        self.store, self.classes = store, state.network.classes
        self.programs: list[Program] = [self.prepare, self.forward]


def step_source(
    transform: InputTransform, store: ImageStore, cached: Trunk | None, training: bool
) -> Source:
    """What a pass starts with: loading that trunk's features, or else augmenting the images."""
    if cached:
        return CachedFeatures(cached, store.tensor)
    return transform.source(store.tensor, training)


class Evaluator:
    """Runs a plan, given its `programs` as the back end has loaded them."""

    def __init__(
        self,
        plan: EvaluationPlan,
        backend: Backend,
        loaded: Iterable[Callable[[], None]],
        multilabel: bool,
    ) -> None:
        self.plan, self.backend, self.multilabel = plan, backend, multilabel
        self.calibration = Calibration()  # scales the logits before they vote
        self._prepare, self._forward = loaded
        self._on_device: object = None  # identifies the records in `plan.views`

    def outputs(self, rows: np.ndarray, views: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Yields each batch's logits by head, then `keep`'s outputs, as views x images x shape."""
        for reads in one_ahead(self._queue_batches(rows, views)):
            yield _collect(reads, len(views))

    def _queue_batches(self, rows: np.ndarray, views: np.ndarray) -> Iterator[Reads]:
        """Queues every view of one more batch of images each time it is advanced.

        A short batch packs several views into a pass, so that a few images cost few passes.
        """
        plan, backend = self.plan, self.backend
        self._prepare()
        for number, start in enumerate(range(0, len(rows), plan.batch)):
            places = plan.store.place(backend, rows[start : start + plan.batch], number % 2)
            pairs = len(views) * len(places)
            reads = []
            for first in range(0, pairs, plan.batch):
                self._write_records(views, places, first)
                self._forward()
                live = slice(min(plan.batch, pairs - first))
                reads.append([backend.read(t, live) for t in plan.logits + plan.features])
            yield reads

    def _write_records(self, views: np.ndarray, places: np.ndarray, first: int) -> None:
        """Writes one pass's (view, image) pairs, from number `first`, unless they are there."""
        if (key := (views.tobytes(), places.tobytes(), first)) == self._on_device:
            return
        pairs = np.arange(first, first + self.plan.batch) % (len(views) * len(places))
        records = views.take(pairs // len(places))
        records["image"] = places[pairs % len(places)]
        self._on_device = None  # in case of Ctrl-C
        self.backend.write(self.plan.views, records[:, None])
        self._on_device = key

    def queue_vote_totals(self, rows: np.ndarray, voting: VotingViews) -> Callable[[], VoteTotals]:
        """Queues every batch, which needs a resident store. The result waits for them.

        Training moves the weights on before any result is known, so even with a gate, every view
        of every image is computed. The gate then picks the ones that count.
        """
        plain = self.queue_vote_totals(rows, voting.gate.plain) if voting.gate else None
        queued = list(self._queue_batches(rows, voting.views))

        def result() -> VoteTotals:
            by_output = zip(*(_collect(reads, len(voting.views)) for reads in queued), strict=True)
            voted = self._totals([np.concatenate(each, axis=1) for each in by_output], voting)
            if not (voting.gate and plain):
                return voted
            uncertain = voting.gate.uncertain(totals := plain())
            voting.gate.add_votes(totals, uncertain, voted.select(uncertain))
            return totals

        return result

    def vote_totals(
        self,
        rows: np.ndarray,
        voting: VotingViews,
        on_batch: Callable[[int], object] = lambda images: None,
        on_kept: OnKept | None = None,
    ) -> VoteTotals:
        """Votes on those rows. After each batch, `on_batch` gets how many images it finished."""
        if not (gate := voting.gate):
            return self._from_every_view(rows, voting, lambda part: on_batch(len(part)), on_kept)
        totals = self._from_every_view(
            rows, gate.plain, lambda part: on_batch(len(part) - len(gate.uncertain(part))), on_kept
        )
        # The uncertain images fill batches of the same size, so nothing is compiled again.
        if len(uncertain := gate.uncertain(totals)):
            others = self._from_every_view(
                rows[uncertain], voting, lambda part: on_batch(len(part))
            )
            gate.add_votes(totals, uncertain, others)
        return totals

    def _from_every_view(
        self,
        rows: np.ndarray,
        voting: VotingViews,
        on_batch: Callable[[VoteTotals], object],
        on_kept: OnKept | None = None,
    ) -> VoteTotals:
        if not len(rows):
            no_logits = np.zeros((1, 0, self.plan.classes), np.float32)
            return VoteTotals.of(no_logits, np.ones(1), self.multilabel)
        parts, batch = list[VoteTotals](), self.plan.batch
        for number, outputs in enumerate(self.outputs(rows, voting.views)):
            parts.append(self._totals(outputs, voting))
            if on_kept:
                on_kept(rows[number * batch :][:batch], outputs[-1][voting.plain])
            on_batch(parts[-1])
        return VoteTotals.joined(parts)

    def _totals(self, outputs: list[np.ndarray], voting: VotingViews) -> VoteTotals:
        heads = len(self.plan.logits)
        weights = _joined([voting.weights] * heads)
        logits = _joined(outputs[:heads]).reshape(len(weights), -1, self.plan.classes)
        return VoteTotals.of(self.calibration.scaled(logits), weights, self.multilabel)


def _collect(reads: Reads, views: int) -> list[np.ndarray]:
    """Waits for a batch, and returns each output as views x images x shape."""
    joined = [_joined([read() for read in passes]) for passes in zip(*reads, strict=True)]
    return [output.reshape(views, -1, *output.shape[1:]) for output in joined]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates, with no copy of a single part."""
    return np.concatenate(parts) if parts[1:] else parts[0]
