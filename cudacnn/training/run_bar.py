"""The progress bar of a whole run, with the loss and the time left."""

from cudacnn.runs.checkpoint import Progress
from cudacnn.system.console import progress_bar
from cudacnn.training.step.lr_schedule import LrSchedule

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
SMOOTHING = 0.005  # the rate averages some 200 updates, so that it includes validation's pauses


class RunBar:
    """`fold` is a fold's number and the count of folds, to show the time left for all of them."""

    def __init__(
        self,
        progress: Progress,
        lr_schedule: LrSchedule,
        fold: tuple[int, int] | None,
        hidden: bool,
    ) -> None:
        self._progress, self._lr_schedule = progress, lr_schedule
        number, folds = fold or (1, 1)
        self._prefix = f"fold {number}/{folds}, " if fold else ""
        self._earlier_steps, total = (number - 1) * lr_schedule.total, folds * lr_schedule.total
        # With a delay, tqdm would not erase a bar that a message had redrawn before that time.
        self._bar = progress_bar(
            total, self._label(), self._steps_done(), hidden, FORMAT, SMOOTHING, delay=0
        )

    def update(self) -> None:
        """Shows the steps that are done, and the mean loss of the epoch so far."""
        progress, bar = self._progress, self._bar
        if images := self._lr_schedule.bounds[progress.step] - progress.overflowed:
            bar.set_postfix_str(f"loss {progress.loss_sum / images:.4f}", refresh=False)
        bar.set_description_str(self._label(), refresh=False)
        bar.update(self._steps_done() - bar.n)

    def close(self) -> None:
        self._bar.close()

    def _label(self) -> str:
        epochs = self._lr_schedule.epochs
        return f"{self._prefix}epoch {min(self._progress.epoch + 1, epochs)}/{epochs}"

    def _steps_done(self) -> int:
        progress = self._progress
        return self._earlier_steps + progress.epoch * self._lr_schedule.steps + progress.step
