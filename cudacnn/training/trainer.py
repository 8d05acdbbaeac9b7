"""The training loop. The host queues a burst of steps, then reads the results of the one before."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

import numpy as np

from cudacnn.checkpoint import Progress
from cudacnn.config import Config
from cudacnn.config.schema import Metric
from cudacnn.console import progress_bar
from cudacnn.data import Split
from cudacnn.metrics import Scores
from cudacnn.training.diagnosis import Row
from cudacnn.training.engine import Burst, Engine
from cudacnn.training.saver import NotFinite
from cudacnn.voting import Ballot, Tally

BURST_SECONDS = 0.1  # long enough to hide the host, short enough to answer Ctrl-C


class Interrupted(Exception):
    pass


def best_row(history: list[Row], metric: Metric) -> Row | None:
    """Ties go to the lower loss."""
    sign = -1 if metric == "loss" else 1
    scored = [row for row in history if "val_loss" in row]
    return max(scored, key=lambda r: (sign * r[f"val_{metric}"], -r["val_loss"]), default=None)


class Trainer:
    """`save(is_best)` is called whenever the device's state matches `progress` and should be kept.

    Every rank takes each decision from the same gathered figures, so that all stay in step.
    """

    def __init__(
        self,
        config: Config,
        engine: Engine,
        validation: Split | None,
        progress: Progress,
        save: Callable[[bool], None],
    ) -> None:
        self.config, self.engine, self.validation = config, engine, validation
        self.progress, self.save, self.team = progress, save, engine.team
        self._stop_signal = self._own_signal = 0
        self._burst_length, self._save_is_due = 1, False
        self._saved_at = self._ticked_at = time.perf_counter()

    @property
    def out_of_patience(self) -> bool:
        train = self.config.train
        best = best_row(self.progress.history, train.metric)
        return bool(
            best and train.patience and self.progress.epoch - best["epoch"] >= train.patience
        )

    def ask_to_stop(self, signal: int) -> None:
        self._own_signal = signal

    def agreed_signal(self) -> int:
        """The signal that any rank has had so far, or 0."""
        return max(self.team.gather(self._own_signal))

    def epochs(self) -> Iterator[tuple[Row, bool]]:
        """Yields each epoch's figures, and whether they are the best so far.

        Ends early, with everything saved, after `ask_to_stop`. Raises NotFinite.
        """
        progress = self.progress
        while progress.epoch < self.engine.timetable.epochs and not self.out_of_patience:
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
        engine, progress, timetable = self.engine, self.progress, self.engine.timetable
        offset, queued = progress.epoch * timetable.steps, progress.step
        pending: list[Burst] = []
        label = f"epoch {progress.epoch + 1}/{timetable.epochs}"
        with progress_bar(timetable.steps, label, progress.step, self.team.rank > 0) as bar:
            while progress.step < timetable.steps:
                pausing = self._stop_signal or self._save_is_due
                if queued < timetable.steps and not pausing and len(pending) < 2:
                    phase_end = timetable.phase(offset + queued).stop - offset
                    end = min(queued + self._burst_length, timetable.steps, phase_end)
                    pending.append(engine.queue(progress.epoch, range(queued, end)))
                    queued = end
                elif pending:
                    bar.update(len(pending[0].steps))
                    self._settle(pending.pop(0))
                elif self._stop_signal:
                    raise Interrupted
                else:
                    self._save(False)

    def _settle(self, burst: Burst) -> None:
        progress, results = self.progress, burst.results()
        own = results, self._own_signal, self._tick(), self._ticked_at - self._saved_at
        everyone, signals, (seconds, *_), (unsaved_seconds, *_) = zip(
            *self.team.gather(own), strict=True
        )
        sizes = np.diff(self.engine.timetable.bounds[burst.steps.start : burst.steps.stop + 1])
        for (loss, right), size in zip(np.sum(everyone, 0).tolist(), sizes.tolist(), strict=True):
            if not math.isfinite(loss):
                raise NotFinite
            progress.loss_sum += loss * size
            progress.right += right
            progress.step += 1
        progress.feed_seconds += burst.feed_seconds
        self._stop_signal = max(signals)
        self._save_is_due = unsaved_seconds >= self.config.train.save_every
        affordable = int(len(burst.steps) * BURST_SECONDS / max(seconds, 1e-6))
        self._burst_length = max(
            min(affordable, 2 * self._burst_length, self.engine.longest_burst), 1
        )

    def _finish_epoch(self) -> Row:
        progress, timetable = self.progress, self.engine.timetable
        row: Row = {
            "epoch": progress.epoch + 1,
            "lr": timetable.rate((progress.epoch + 1) * timetable.steps - 1),
            "train_loss": progress.loss_sum / timetable.images,
            "train_accuracy": progress.right / timetable.images,
        }
        if self.validation:
            scores, vote = self._validate(self.validation, vote=False), self.config.vote
            for metric in "loss", "accuracy", "balanced_accuracy", "f1":
                row[f"val_{metric}"] = getattr(scores, metric)
            if vote.every and row["epoch"] % vote.every == 0:
                row["val_vote_accuracy"] = self._validate(self.validation, vote=True).accuracy
        self._tick()
        row |= {
            "seconds": round(progress.seconds, 3),
            "feed_seconds": round(progress.feed_seconds, 3),
        }
        progress.history.append(row)
        progress.epoch, progress.step = progress.epoch + 1, 0
        progress.loss_sum = progress.right = progress.seconds = progress.feed_seconds = 0.0
        return row

    def _validate(self, split: Split, vote: bool) -> Scores:
        def unless_stopping(images: int) -> None:
            if self._own_signal:
                raise Interrupted

        engine, options, tally = self.engine, self.config.vote, None
        assert engine.evaluator
        engine.share_statistics()
        rows = np.array_split(split.rows, self.team.size)[self.team.rank]
        ballot = Ballot.of(engine.frame, options if vote else None)
        with contextlib.suppress(Interrupted):
            tally = engine.evaluator.tally(rows, ballot, unless_stopping)
        tallies = self.team.gather(tally)
        if self.agreed_signal():
            raise Interrupted
        probabilities = Tally.joined(tallies).scores(options.mode if vote else "soft")
        if not np.isfinite(probabilities).all():
            raise NotFinite
        return Scores(probabilities, split.labels)

    def _save(self, is_best: bool) -> None:
        self.save(is_best)
        self._saved_at, self._save_is_due = time.perf_counter(), False

    def _tick(self) -> float:
        before, self._ticked_at = self._ticked_at, time.perf_counter()
        self.progress.seconds += self._ticked_at - before
        return self._ticked_at - before
