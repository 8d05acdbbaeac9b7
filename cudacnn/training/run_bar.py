"""The progress bar of a whole run, with the loss and the time left."""

from cudacnn.runs.checkpoint import Progress
from cudacnn.system.console import progress_bar
from cudacnn.training.lr_schedule import LrSchedule

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
SMOOTHING = 0.005  # the rate averages some 200 updates, so that it includes validation's pauses


class RunBar:
    def __init__(self, progress: Progress, lr_schedule: LrSchedule, hidden: bool) -> None:
        self._progress, self._lr_schedule = progress, lr_schedule
        # With a delay, tqdm would not erase a bar that a message had redrawn before that time.
        self._bar = progress_bar(
            lr_schedule.total, self._label(), self._steps_done(), hidden, FORMAT, SMOOTHING, delay=0
        )

    def update(self) -> None:
        """The loss is the mean over the epoch so far."""
        progress, bar = self._progress, self._bar
        if images := self._lr_schedule.bounds[progress.step] - progress.overflowed:
            bar.set_postfix_str(f"loss {progress.loss_sum / images:.4f}", refresh=False)
        bar.set_description_str(self._label(), refresh=False)
        bar.update(self._steps_done() - bar.n)

    def close(self) -> None:
        self._bar.close()

    def _label(self) -> str:
        epochs = self._lr_schedule.epochs
        return f"epoch {min(self._progress.epoch + 1, epochs)}/{epochs}"

    def _steps_done(self) -> int:
        return self._progress.epoch * self._lr_schedule.steps + self._progress.step
