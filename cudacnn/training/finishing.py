"""What follows a run's last epoch: calibration, the last checkpoints and the report."""

import importlib
import threading
from pathlib import Path

from cudacnn.config import Config
from cudacnn.inference.calibrating import calibrate
from cudacnn.inference.model import Model
from cudacnn.layers.plan import State
from cudacnn.runs import folders
from cudacnn.runs.calibration import PREFIX
from cudacnn.runs.checkpoint import Checkpoint, Progress, read_checkpoint
from cudacnn.runs.history import best_row
from cudacnn.training import diagnosis
from cudacnn.training.checkpoint_writer import CheckpointWriter, Snapshot
from cudacnn.training.preparation import Run
from cudacnn.training.step.batches import effective_weights
from cudacnn.training.step.loaded import Arrays


def calibration_of(checkpoint: Checkpoint) -> Arrays:
    return {name: array for name, array in checkpoint.arrays.items() if name.startswith(PREFIX)}


def import_report_early() -> None:
    """Imports the report's modules on a thread, while the training thread waits for the device."""
    threading.Thread(target=importlib.import_module, args=["cudacnn.report"]).start()


def finish(
    run: Run,
    writer: CheckpointWriter,
    progress: Progress,
    state: State | None,
    trunk_digest: str | None = None,
) -> None:
    """Calibrates while the last save is still waiting, so a short run writes each file once.

    `state` holds the last epoch's weights, if they are on the device.
    """
    config, dataset, folder, history = run.config, run.dataset, writer.folder, progress.history
    row = best_row(history, config.train.metric) or history[-1]
    if warning := diagnosis.chance_warning(row, dataset):
        run.logger.info(warning)
    report, last = folder / folders.REPORT, folder / folders.LAST
    is_reported = not writer.newest and report.exists() and _time(report) >= _time(last)
    reports = config.report and not is_reported
    if config.calibrate or reports:
        best = _best_checkpoint(writer, config)
        is_last = best.record.progress.position == progress.position
        model = Model(best, run.backend, state if is_last else None)
        model.trunk_digest = trunk_digest
        if config.calibrate and not calibration_of(best):
            arrays = best.arrays | calibrate(model, dataset, effective_weights(config, dataset))
            names = {best.path.name, folders.LAST} if is_last else {best.path.name}
            writer.save(Snapshot(best.record, arrays), names)
        writer.hurry()
        if reports:
            from cudacnn.report import write_report

            write_report(report, model, dataset, history)
    writer.close()
    if reports:
        report.touch()  # one that is older than the last checkpoint counts as outdated


def _best_checkpoint(writer: CheckpointWriter, config: Config) -> Checkpoint:
    """The checkpoint that the folder stands for. It is read only if it predates a resume."""
    has_best = folders.BEST in writer.newest or (writer.folder / folders.BEST).is_file()
    name = folders.BEST if has_best else folders.LAST
    if snapshot := writer.newest.get(name):
        return Checkpoint(writer.folder / name, snapshot.record, snapshot.arrays(), config)
    return read_checkpoint(writer.folder / name)


def _time(path: Path) -> int:
    return path.stat().st_mtime_ns
