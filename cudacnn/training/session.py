"""Trains a prepared run, and fills its folder."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cudacnn.data.summary import SKIPPED_FILE
from cudacnn.errors import InputError, Stopped
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Progress, Record, read_checkpoint
from cudacnn.runs.history import Row, best_row
from cudacnn.system.console import counted, duration
from cudacnn.system.files import replace_file, write_csv
from cudacnn.system.signals import Interrupt, on_stop_signal
from cudacnn.training import changes, diagnosis, overview, resuming
from cudacnn.training.checkpoint_writer import CheckpointWriter, Download, NotFinite, Snapshot
from cudacnn.training.preparation import Run
from cudacnn.training.run_bar import RunBar
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import Arrays, LoadedEngine
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.trainer import Trainer
from cudacnn.training.weights.starting import starting_arrays


def check(run: Run) -> None:
    """Makes the last checks that could refuse the run, and writes nothing."""
    _initial_arrays(run, plan_engine(run.config, run.dataset, run.backend, run.world))


def train(run: Run) -> Path:
    """Every check that can refuse the run comes before anything is written to disk."""
    saved = run.checkpoint.record.progress if run.checkpoint else Progress()
    progress, loaded = saved.model_copy(deep=True), _load_engine(run)
    with _claimed_folder(run, progress) as folder:
        for line in overview.describe_data(run):
            run.logger.info(line)
        for line in overview.describe_training(run, loaded.engine, folder):
            run.logger.info(line)
        _open_features(run, loaded, progress)
        scores = _train_epochs(run, loaded, progress, folder)
        del loaded  # the report needs the device's memory
        try:
            run.world.on_rank_zero(lambda: _finish(run, folder, progress.history, scores))
        except Interrupt as interrupt:
            raise _stopped(run, folder, progress, interrupt.number) from None
    return folder


def _initial_arrays(run: Run, engine: Engine) -> Arrays:
    if run.checkpoint:
        return changes.continued_arrays(run.checkpoint, engine.lr_schedule)
    return starting_arrays(run.config, run.dataset, engine.network, run.pretrained)


def _load_engine(run: Run) -> LoadedEngine:
    engine = plan_engine(run.config, run.dataset, run.backend, run.world)
    if run.checkpoint or run.pretrained or run.backend.is_cpu:
        return LoadedEngine(engine, run.backend, _initial_arrays(run, engine))
    with ThreadPoolExecutor(1) as thread:  # new weights are drawn while the images are uploaded
        return LoadedEngine(engine, run.backend, thread.submit(_initial_arrays, run, engine))


@contextmanager
def _claimed_folder(run: Run, progress: Progress) -> Iterator[Path]:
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
        CheckpointWriter(folder).write_metrics(progress.history)
        if run.checkpoint and not run.in_place and (best := resuming.best_so_far(run.checkpoint)):
            replace_file(folder / folders.BEST, best.read_bytes())
        stack.enter_context(run.logger.log_to(folder, progress.epoch))
        return folder

    with ExitStack() as stack:
        yield run.world.on_rank_zero(claim)


def _open_features(run: Run, loaded: LoadedEngine, progress: Progress) -> None:
    """Runs the frozen layers, and counts their time as part of the epoch that comes next."""
    lr_schedule, caches = loaded.engine.lr_schedule, loaded.engine.caches
    if progress.epoch >= lr_schedule.epochs or not caches:
        return
    # A run that stopped while it validated goes on in the phase of its epoch's last step.
    step, started = min(progress.step, lr_schedule.steps - 1), time.perf_counter()
    loaded.open_features(progress.epoch * lr_schedule.steps + step)
    progress.seconds += (seconds := time.perf_counter() - started)
    computed = max(cache.computed for cache in caches)
    work = f"computed once, for {counted(computed, 'view')}, in {duration(seconds)}"
    run.logger.info(f"frozen layers: {work if computed else 'their outputs are cached'}")


def _train_epochs(
    run: Run, loaded: LoadedEngine, progress: Progress, folder: Path
) -> Scores | None:
    """Advances `progress`. Returns the best epoch's validation scores, if it has them."""
    config, world, engine = run.config, run.world, loaded.engine
    train, lr_schedule = config.train, engine.lr_schedule
    writer = CheckpointWriter(folder, train.save_every, engine.state.saved_bytes)
    record = _record(run, engine)

    def snapshot(queued: Download | None) -> Snapshot:
        download = queued or loaded.download()
        now = {"history": list(progress.history), "finished": trainer.is_finished}
        current = record.model_copy(update={"progress": progress.model_copy(update=now)})
        return Snapshot(current, lambda: download() | run.dataset.record)

    def save(is_best: bool, download: Download | None = None) -> None:
        world.on_rank_zero(lambda: writer.save(snapshot(download), is_best))

    fold, folds = config.data.fold, config.data.folds
    among = (fold, folds) if run.cross_validation and fold and folds else None
    bar = RunBar(progress, lr_schedule, among, hidden=world.rank > 0)
    trainer = Trainer(config, loaded, run.dataset.validation, progress, save, bar.update)
    try:
        with on_stop_signal(trainer.request_stop), closing(bar), closing(writer):
            if run.checkpoint and (
                run.changes or not run.in_place or run.checkpoint.path.name != folders.LAST
            ):
                save(False)  # so that a kill in the first epoch does not undo the resume
            for row, is_best in trainer.epochs():
                run.logger.log_epoch(row, lr_schedule.epochs, is_best and train.metric != "last")
            world.on_rank_zero(writer.close)
    except NotFinite:
        taken = progress.epoch * lr_schedule.steps + progress.step
        raise diagnosis.diverged(config, engine.state.precision, taken, folder) from None
    if writer.metrics_in_use:
        run.logger.info(
            f"{folder / folders.METRICS} is open in another program, so it lacks the last "
            f"epochs. Close it, and then run: {run.resume_command(folder)}",
            wrap=False,
        )
    if number := trainer.agreed_signal():
        raise _stopped(run, folder, progress, number)
    if train.patience and trainer.out_of_patience:
        reason = f"{counted(train.patience, 'epoch')} brought no better {train.metric}"
        run.logger.info(f"stopping early: {reason}; a larger train.patience goes on")
    return trainer.best_scores


def _record(run: Run, engine: Engine) -> Record:
    config, dataset, specs = run.config, run.dataset, engine.lr_schedule.optimizer_specs
    return Record(
        name=config.name,
        source=config.source,
        config=config.to_yaml(),
        overrides=config.overrides,
        classes=dataset.classes,
        preprocessing=dataset.preprocessing,
        fingerprint=dataset.fingerprint,
        optimizers={name: spec.optimizer for name, spec in specs.items()},
        progress=Progress(),
    )


def _stopped(run: Run, folder: Path, progress: Progress, signal: int) -> Stopped:
    advice = f"To go on: {run.resume_command(folder)}"
    return Stopped(signal, f"stopped and saved {progress.position}. {advice}")


def _finish(run: Run, folder: Path, history: list[Row], scores: Scores | None) -> None:
    dataset = run.dataset
    row = best_row(history, run.config.train.metric) or history[-1]
    if warning := diagnosis.chance_warning(row, (dataset.validation or dataset.train).labels):
        run.logger.info(warning)
    report, last = folder / folders.REPORT, folder / folders.LAST
    is_reported = report.exists() and report.stat().st_mtime_ns >= last.stat().st_mtime_ns
    if run.config.report and not is_reported:
        from cudacnn.report import write_report

        model = Model(read_checkpoint(folders.find_model(folder)), run.backend)
        write_report(report, model, dataset, history, scores)
