"""The training loop. The host queues a chunk of steps, then reads the results of the one before."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.config import Config
from cudacnn.data import DataSplit
from cudacnn.inference.evaluator import Evaluator
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.voting import VotingViews
from cudacnn.runs.checkpoint import Progress
from cudacnn.runs.history import Row, best_row
from cudacnn.system.console import progress_bar
from cudacnn.training.checkpoint_writer import NotFinite
from cudacnn.training.engine import Engine, StepChunk

CHUNK_SECONDS = 0.1  # long enough to hide host overhead, short enough to notice Ctrl-C


class Interrupted(Exception):
    pass


class RankResult(NamedTuple):
    """What each rank reports after a chunk. Decisions use rank 0's times, so that all agree."""

    results: np.ndarray
    signal: int
    seconds: float
    unsaved_seconds: float


class Trainer:
    """Calls `save(is_best)` when a checkpoint is due and the device's state matches `progress`.

    Every rank makes each decision from the same all-gathered values, so none can diverge.
    """

    def __init__(
        self,
        config: Config,
        engine: Engine,
        validation: DataSplit | None,
        progress: Progress,
        save: Callable[[bool], None],
    ) -> None:
        self.config, self.engine, self.validation = config, engine, validation
        self.progress, self.save, self.world = progress, save, engine.world
        self._stop_signal = self._own_signal = 0
        self._chunk_steps, self._save_is_due = 1, False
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
                row = self._finish_epoch()
            except Interrupted:
                self._save(False)
                return
            is_best = best_row(progress.history, self.config.train.metric) is row
            self._save(is_best)
            yield row, is_best

    def _train_epoch(self) -> None:
        engine, progress, lr_schedule = self.engine, self.progress, self.engine.lr_schedule
        offset, queued = progress.epoch * lr_schedule.steps, progress.step
        pending: list[StepChunk] = []
        label = f"epoch {progress.epoch + 1}/{lr_schedule.epochs}"
        with progress_bar(lr_schedule.steps, label, progress.step, self.world.rank > 0) as bar:
            while progress.step < lr_schedule.steps:
                pausing = self._stop_signal or self._save_is_due
                if queued < lr_schedule.steps and not pausing and len(pending) < 2:
                    phase_end = lr_schedule.phase(offset + queued).stop - offset
                    end = min(queued + self._chunk_steps, lr_schedule.steps, phase_end)
                    with self.world.waiting():
                        pending.append(engine.queue(progress.epoch, range(queued, end)))
                    queued = end
                elif pending:
                    bar.update(len(pending[0].steps))
                    self._collect(pending.pop(0))
                elif self._stop_signal:
                    raise Interrupted
                else:
                    self._save(False)

    def _collect(self, chunk: StepChunk) -> None:
        with self.world.waiting():  # on a GPU, the steps wait for NCCL
            progress, results = self.progress, chunk.results()
        own = RankResult(
            results, self._own_signal, self._advance_clock(), self._clock - self._saved_at
        )
        ranks: list[RankResult] = self.world.all_gather(own)
        totals = np.sum([rank.results for rank in ranks], 0)
        sizes = np.diff(self.engine.lr_schedule.bounds[chunk.steps.start : chunk.steps.stop + 1])
        for (loss, correct), size in zip(totals.tolist(), sizes.tolist(), strict=True):
            if not math.isfinite(loss):
                raise NotFinite
            progress.loss_sum += loss * size
            progress.right += correct
            progress.step += 1
        progress.feed_seconds += chunk.feed_seconds
        self._stop_signal = max(rank.signal for rank in ranks)
        self._save_is_due = ranks[0].unsaved_seconds >= self.config.train.save_every
        affordable = int(len(chunk.steps) * CHUNK_SECONDS / max(ranks[0].seconds, 1e-6))
        longest = min(2 * self._chunk_steps, self.engine.max_chunk_steps)
        self._chunk_steps = max(min(affordable, longest), 1)

    def _finish_epoch(self) -> Row:
        progress, lr_schedule = self.progress, self.engine.lr_schedule
        row: Row = {
            "epoch": progress.epoch + 1,
            "lr": lr_schedule.rate((progress.epoch + 1) * lr_schedule.steps - 1),
            "train_loss": progress.loss_sum / lr_schedule.images,
            "train_accuracy": progress.right / lr_schedule.images,
        }
        if (split := self.validation) and (evaluator := self.engine.evaluator):
            scores, every = self._validate(evaluator, split, vote=False), self.config.vote.every
            for metric in "loss", "accuracy", "balanced_accuracy", "f1":
                row[f"val_{metric}"] = getattr(scores, metric)
            if every and row["epoch"] % every == 0:
                row["val_vote_accuracy"] = self._validate(evaluator, split, vote=True).accuracy
        self._advance_clock()
        row |= {
            "seconds": round(progress.seconds, 3),
            "feed_seconds": round(progress.feed_seconds, 3),
        }
        progress.history.append(row)
        progress.epoch, progress.step = progress.epoch + 1, 0
        progress.loss_sum = progress.right = progress.seconds = progress.feed_seconds = 0.0
        return row

    def _validate(self, evaluator: Evaluator, split: DataSplit, vote: bool) -> Scores:
        def check_for_stop(images: int) -> None:
            if self._own_signal:
                raise Interrupted

        engine, options = self.engine, self.config.vote
        engine.broadcast_statistics()
        shard = np.array_split(np.arange(len(split)), self.world.size)[self.world.rank]
        voting = VotingViews.of(engine.transform, options if vote else None)
        parts = []
        with contextlib.suppress(Interrupted):
            for chunk in image_chunks(len(shard), evaluator.classes * len(voting.views)):
                totals = evaluator.vote_totals(split.rows[shard[chunk]], voting, check_for_stop)
                probabilities = totals.scores(options.mode if vote else "soft")
                parts.append(Scores.of(probabilities, split.labels[shard[chunk]]))
        if self.agreed_signal():
            raise Interrupted
        scores = Scores.joined(self.world.all_gather(Scores.joined(parts)))
        if not np.isfinite(scores.confidence).all():
            raise NotFinite
        return scores

    def _save(self, is_best: bool) -> None:
        self.save(is_best)
        self._saved_at, self._save_is_due = time.perf_counter(), False

    def _advance_clock(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        self.progress.seconds += self._clock - before
        return self._clock - before
