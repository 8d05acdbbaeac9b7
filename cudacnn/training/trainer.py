"""The training loop. The host queues a chunk of steps, then reads the results of the one before."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.config import Config
from cudacnn.data import DataSplit
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.pipeline.image_store import Resident
from cudacnn.runs.checkpoint import Progress
from cudacnn.runs.history import Row, best_row
from cudacnn.training.checkpoint_writer import Download, NotFinite
from cudacnn.training.overflow import repair_overflows
from cudacnn.training.step.loaded import LoadedEngine, StepChunk

CHUNK_SECONDS = 0.1  # long enough to hide host overhead, short enough to notice Ctrl-C
SHORT_EPOCH_SECONDS = 1  # in a longer epoch, the host's work at its end is too little to matter
MAX_BAD_STEPS = 50  # fp16 overflows in a row; no loss scale needs so many halvings


class Interrupted(Exception):
    """A stop signal has cut the epoch short."""


class RankResult(NamedTuple):
    """What each rank reports after a chunk. Decisions use rank 0's times, so that all agree."""

    results: np.ndarray
    signal: int
    seconds: float
    unsaved_seconds: float


class Trainer:
    """Runs the epochs, and calls `save(is_best, is_finished, download)` when a checkpoint is due.

    `download` gives the tensors that match `progress`. If it is None, the device holds them now.

    Every rank makes each decision from the same all-gathered values, so none can diverge.
    """

    def __init__(
        self,
        config: Config,
        loaded: LoadedEngine,
        validation: DataSplit | None,
        progress: Progress,
        save: Callable[[bool, bool, Download | None], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.config, self.loaded, self.validation = config, loaded, validation
        self.engine = engine = loaded.engine
        self.progress, self.save, self.world = progress, save, engine.world
        self.on_progress = on_progress
        self._voting = functools.cache(
            lambda vote: VotingViews.of(engine.transform, config.vote if vote else None)
        )
        self._stop_signal = self._own_signal = 0
        self._chunk_steps, self._save_is_due = 1, False
        self._pending: list[StepChunk] = []  # queued but not yet collected
        self._loss_scales: list[Callable[[], np.ndarray]] = []  # in fp16, after each of those
        self._saved_at = self._clock = time.perf_counter()

    @property
    def out_of_patience(self) -> bool:
        train = self.config.train
        best = best_row(self.progress.history, train.metric)
        if not (best and train.patience):
            return False
        return self.progress.epoch - best["epoch"] >= train.patience

    @property
    def is_finished(self) -> bool:
        return self.progress.epoch >= self.engine.lr_schedule.epochs or self.out_of_patience

    def request_stop(self, signal: int) -> None:
        self._own_signal = signal

    def agreed_signal(self) -> int:
        """The stop signal that any rank has received, or 0. It is a collective call."""
        return max(self.world.all_gather(self._own_signal))

    def epochs(self) -> Iterator[tuple[Row, bool]]:
        """Yields each epoch's metrics, and whether they are the best so far.

        Ends early, with everything saved, after `request_stop`. Raises NotFinite.
        """
        progress = self.progress
        while not self.is_finished:
            try:
                self._train_epoch()
                if self._pending:
                    scores, download = self._queue_past_the_epoch()
                else:
                    scores, download = [self._validate(vote) for vote in self._votes()], None
            except Interrupted:
                self._save(False)
                return
            row = self._finish_epoch(scores)
            is_best = best_row(progress.history, self.config.train.metric) is row
            self._save(is_best, download)
            yield row, is_best
        for chunk in self._pending:  # steps beyond an early stop, which no checkpoint includes
            chunk.results()

    def _train_epoch(self) -> None:
        """Queues the epoch's steps and collects them; in a short epoch, all but the last chunk."""
        progress, lr_schedule, pending = self.progress, self.engine.lr_schedule, self._pending
        queued, overlaps = pending[-1].steps.stop if pending else progress.step, self._can_overlap()
        while progress.step < lr_schedule.steps:
            pausing = self._stop_signal or self._save_is_due
            if queued < lr_schedule.steps and not pausing and len(pending) < 2:
                queued = self._queue(progress.epoch, queued)
            elif overlaps and not pausing and len(pending) == 1:
                return
            elif pending:
                self._collect(pending.pop(0))
            elif self._stop_signal:
                raise Interrupted
            else:
                self._save(False)

    def _queue(self, epoch: int, start: int) -> int:
        """Queues one chunk of an epoch, and returns the step after it."""
        lr_schedule = self.engine.lr_schedule
        offset = epoch * lr_schedule.steps
        phase_end = lr_schedule.phase(offset + start).stop - offset
        end = min(start + self._chunk_steps, lr_schedule.steps, phase_end)
        with self.world.waiting():
            self._pending.append(self.loaded.queue(epoch, range(start, end)))
        if loss_scale := self.engine.state.loss_scale:
            self._loss_scales.append(self.loaded.backend.read(loss_scale))
        return end

    def _can_overlap(self) -> bool:
        """Whether to keep the device busy while the host finishes this epoch.

        All of validation must be queued at once, so its images must already be on the device and
        its outputs small. Several ranks have to wait for each other at that point anyway.
        """
        feed, history, split = self.loaded.feed, self.progress.history, self.validation
        if self.world.size > 1 or not history or history[-1]["seconds"] >= SHORT_EPOCH_SECONDS:
            return False
        if not isinstance(feed.store, Resident):
            return False
        if not (split and feed.validation):
            return True
        outputs = feed.validation.classes * len(self._voting(any(self._votes())).views)
        return feed.validation.store is feed.store and len(image_chunks(len(split), outputs)) == 1

    def _queue_past_the_epoch(self) -> tuple[list[Scores], Download]:
        """Queues validation, a copy of the state and the next epoch's first chunk, then waits."""
        engine, epoch = self.engine, self.progress.epoch
        validations = [self._queue_validation(vote) for vote in self._votes()]
        download = self.loaded.download()
        if epoch + 1 < engine.lr_schedule.epochs:
            self._queue(epoch + 1, 0)
        self._collect(self._pending.pop(0))
        return [_finite(scores(download)) for scores in validations], download

    def _collect(self, chunk: StepChunk) -> None:
        with self.world.waiting():  # on a GPU, the steps wait for NCCL
            progress, results = self.progress, chunk.results()
        own = RankResult(
            results, self._own_signal, self._advance_clock(), self._clock - self._saved_at
        )
        ranks: list[RankResult] = self.world.all_gather(own)
        totals = np.sum([rank.results for rank in ranks], 0)
        sizes = np.diff(self.engine.lr_schedule.bounds[chunk.steps.start : chunk.steps.stop + 1])
        finite = np.isfinite(totals[:, 0])
        if self._loss_scales:
            self._check_loss_scale(self._loss_scales.pop(0)()[0])
            progress.overflowed += int(sizes[~finite].sum())
        elif not finite.all():
            progress.step += int(finite.argmin())
            raise NotFinite
        losses = (totals[:, 0] * sizes)[finite]
        # One step at a time, so that the rounding does not depend on the length of the chunks.
        progress.loss_sum = float(np.append(progress.loss_sum, losses).cumsum()[-1])
        progress.right += float(totals[:, 1].sum())
        progress.step += len(totals)
        progress.feed_seconds += chunk.feed_seconds
        self.on_progress()
        self._stop_signal = max(rank.signal for rank in ranks)
        self._save_is_due = ranks[0].unsaved_seconds >= self.config.train.save_every
        affordable = int(len(chunk.steps) * CHUNK_SECONDS / max(ranks[0].seconds, 1e-6))
        longest = min(2 * self._chunk_steps, self.engine.max_chunk_steps)
        self._chunk_steps = max(min(affordable, longest), 1)

    def _check_loss_scale(self, record: np.void) -> None:
        """In fp16 the device skips a step that overflows, so only many in a row are divergence."""
        if record["bad_steps"] >= MAX_BAD_STEPS:
            raise NotFinite
        self.progress.skipped_steps = int(record["skipped_steps"])

    def _finish_epoch(self, scores: list[Scores]) -> Row:
        progress, lr_schedule = self.progress, self.engine.lr_schedule
        if progress.overflowed == lr_schedule.images:
            raise NotFinite
        row: Row = {
            "epoch": progress.epoch + 1,
            "lr": lr_schedule.rate((progress.epoch + 1) * lr_schedule.steps - 1),
            "train_loss": progress.loss_sum / (lr_schedule.images - progress.overflowed),
            "train_accuracy": progress.right / lr_schedule.images,
        }
        if scores:
            row |= score_columns("val", scores[0])
        if len(scores) > 1:
            row["val_vote_accuracy"] = scores[1].accuracy
        if self.engine.state.loss_scale:
            row["skipped_steps"] = progress.skipped_steps
        self._advance_clock()
        row |= {
            "seconds": round(progress.seconds, 3),
            "feed_seconds": round(progress.feed_seconds, 3),
        }
        progress.history.append(row)
        progress.epoch, progress.step, progress.overflowed = progress.epoch + 1, 0, 0
        progress.loss_sum = progress.right = progress.seconds = progress.feed_seconds = 0.0
        return row

    def _votes(self) -> list[bool]:
        """For each validation pass that this epoch ends with, whether it votes."""
        if not self.validation:
            return []
        every = self.config.vote.every
        return [False, True] if every and (self.progress.epoch + 1) % every == 0 else [False]

    def _scores(
        self, totals: VoteTotals, positions: np.ndarray, vote: bool, download: Download | None
    ) -> Scores:
        split = self.validation
        assert split
        repair_overflows(totals, self.loaded, split, positions, self._voting(vote), download)
        mode = self.config.vote.mode if vote else "soft"
        return Scores.of(totals.scores(mode), split.labels[positions])

    def _queue_validation(self, vote: bool) -> Callable[[Download], Scores]:
        split, evaluator = self.validation, self.loaded.evaluator
        assert split
        totals = evaluator.queue_vote_totals(self.loaded.feed.validation_rows, self._voting(vote))
        return lambda download: self._scores(totals(), np.arange(len(split)), vote, download)

    def _validate(self, vote: bool) -> Scores:
        def check_for_stop(images: int) -> None:
            if self._own_signal:
                raise Interrupted

        split, evaluator = self.validation, self.loaded.evaluator
        assert split
        self.loaded.broadcast_statistics()
        shard = np.array_split(np.arange(len(split)), self.world.size)[self.world.rank]
        voting, parts = self._voting(vote), []
        with contextlib.suppress(Interrupted):
            for chunk in image_chunks(len(shard), evaluator.plan.classes * len(voting.views)):
                rows = self.loaded.feed.validation_rows[shard[chunk]]
                totals = evaluator.vote_totals(rows, voting, check_for_stop)
                parts.append(self._scores(totals, shard[chunk], vote, None))
        if self.agreed_signal():
            raise Interrupted
        return _finite(Scores.joined(self.world.all_gather(Scores.joined(parts))))

    def _save(self, is_best: bool, download: Download | None = None) -> None:
        self.save(is_best, self.is_finished, download)
        self._saved_at, self._save_is_due = time.perf_counter(), False

    def _advance_clock(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        self.progress.seconds += self._clock - before
        return self._clock - before


def score_columns(prefix: str, scores: Scores) -> Row:
    metrics = ["loss", "accuracy", "balanced_accuracy", "f1"]
    if scores.multilabel and scores.support.any():
        metrics.append("mean_average_precision")
    return {f"{prefix}_{metric}": getattr(scores, metric) for metric in metrics}


def _finite(scores: Scores) -> Scores:
    if not np.isfinite(scores.confidence).all():
        raise NotFinite
    return scores
