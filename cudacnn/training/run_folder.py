"""Holds a run's folder while it trains, and sees that what it saves reaches the disk."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cudacnn.data.summary import SKIPPED_FILE
from cudacnn.errors import InputError, Stopped
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Progress
from cudacnn.runs.history import Row
from cudacnn.system.files import replace_file, write_csv
from cudacnn.system.signals import Interrupt, on_stop_signal
from cudacnn.training import resuming
from cudacnn.training.checkpoint_writer import CheckpointWriter
from cudacnn.training.preparation import Run


@contextmanager
def claimed_folder(run: Run, history: list[Row]) -> Iterator[Path]:
    """Locks the folder and checks it again, since another process may have written there."""

    def claim() -> Path:
        folder = stack.enter_context(folders.claim(run.output, run.config.name))
        folders.require_free(folder, run.in_place)
        if run.checkpoint and resuming.is_behind(run.checkpoint, folder):
            later = f"{folder / folders.LAST} is later than the checkpoint to resume"
            raise InputError(f"{later}: resume that, or choose another --output")
        folders.write_config(folder, run.config)
        if run.dataset.skipped:
            write_csv(folder / SKIPPED_FILE, [("path", "reason"), *run.dataset.skipped])
        CheckpointWriter(folder).write_metrics(history)
        if run.checkpoint and not run.in_place and (best := resuming.best_so_far(run.checkpoint)):
            replace_file(folder / folders.BEST, best.read_bytes())
        stack.enter_context(run.logger.log_to(folder, len(history)))
        return folder

    with ExitStack() as stack:
        yield run.world.on_rank_zero(claim)


@contextmanager
def saving(run: Run, folder: Path, progress: Progress, size: int = 0) -> Iterator[CheckpointWriter]:
    """Yields a writer, and flushes it however the block ends. A stop signal raises Stopped."""
    writer, signals = CheckpointWriter(folder, run.config.train.save_every, size), list[int]()
    try:
        yield writer
    except Interrupt as interrupt:
        signals.append(interrupt.number)
    finally:
        with on_stop_signal(signals.append):
            writer.close()
    command = run.resume_command(folder)
    if writer.metrics_in_use:
        problem = f"{folder / folders.METRICS} is open in another program"
        advice = f"so it lacks the last epochs. Close it, and then run: {command}"
        run.logger.info(f"{problem}, {advice}", wrap=False)
    if signals:
        raise Stopped(signals[0], f"stopped and saved {progress.position}. To go on: {command}")
