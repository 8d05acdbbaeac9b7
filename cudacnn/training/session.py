"""Trains a prepared run, and fills its folder."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.inference.calibrating import calibrate
from cudacnn.inference.model import Model
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint, Choices, Progress, Record
from cudacnn.runs.history import Row
from cudacnn.system.console import counted
from cudacnn.system.signals import Interrupt, on_stop_signal
from cudacnn.training import changes, diagnosis, overview
from cudacnn.training.checkpoint_writer import CheckpointWriter, Download, NotFinite, Snapshot
from cudacnn.training.finishing import calibration_of, finish, import_report_early
from cudacnn.training.preparation import Run
from cudacnn.training.probing import Probe, probe_features, with_choices
from cudacnn.training.run_bar import RunBar
from cudacnn.training.run_folder import claimed_folder, saving
from cudacnn.training.step.batches import effective_weights
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.features import describe_pass
from cudacnn.training.step.loaded import Arrays, LoadedEngine
from cudacnn.training.step.lr_schedule import LrSchedule
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.trainer import Trainer
from cudacnn.training.weights.starting import starting_arrays


def check(run: Run) -> None:
    """Makes the last checks that could refuse the run, and writes nothing."""
    config = with_choices(run.config, _choices(run, None))
    _initial_arrays(run, plan_engine(config, run.dataset, run.backend, run.world))


def train(run: Run) -> Path:
    """Trains, and returns the run's folder. Nothing is written until every check has passed."""
    for line in overview.describe_data(run):
        run.logger.info(line)
    probe = probe_features(run)
    config = with_choices(run.config, _choices(run, probe))
    if probe and probe.row:
        return _keep_probe(run, config, probe, probe.row)
    return _train_in_epochs(run, config, probe)


def _choices(run: Run, probe: Probe | None) -> Choices:
    if run.checkpoint:
        return changes.kept_choices(run.checkpoint, run.config)
    return probe.choices if probe else {}


def _keep_probe(run: Run, config: Config, probe: Probe, row: Row) -> Path:
    """Saves the probe as the run's one epoch. It is the whole model, so no step is planned."""
    progress = Progress(epoch=1, history=[row], finished=True)
    lr_schedule = LrSchedule(config, probe.network, len(run.dataset.train))
    record = replace(_record(run, lr_schedule, probe), progress=progress)
    arrays = probe.arrays | run.dataset.record
    if config.calibrate:
        model = Model(Checkpoint(Path(folders.LAST), record, arrays, run.config), run.backend)
        weights = effective_weights(config, run.dataset)
        arrays = arrays | calibrate(model, run.dataset, weights, probe.outputs)

    def save_and_finish() -> None:
        writer.save(Snapshot(record, arrays), _file_names(bool(run.dataset.validation)))
        run.logger.log_epoch(row, 1, is_best=False)
        finish(run, writer, progress, probe.state, probe.trunk_digest)

    with claimed_folder(run, []) as folder:
        for line in overview.describe_training(run, probe.network, lr_schedule, probe, folder):
            run.logger.info(line)
        with saving(run, folder, progress) as writer:
            run.world.on_rank_zero(save_and_finish)
    return folder


def _train_in_epochs(run: Run, config: Config, probe: Probe | None) -> Path:
    progress = copy.deepcopy(run.checkpoint.record.progress) if run.checkpoint else Progress()
    progress.seconds += probe.seconds if probe else 0
    loaded = _load_engine(run, config, probe)
    lr_schedule, state = loaded.engine.lr_schedule, loaded.engine.state
    with claimed_folder(run, progress.history) as folder:
        for line in overview.describe_training(run, state.network, lr_schedule, probe, folder):
            run.logger.info(line)
        _open_features(run, loaded, progress)
        try:
            with saving(run, folder, progress, state.saved_bytes) as writer:
                _run_epochs(run, loaded, _record(run, lr_schedule, probe), progress, writer)
                del loaded  # calibration and the report need the device's memory
                run.world.on_rank_zero(lambda: finish(run, writer, progress, state))
        except NotFinite:
            taken = progress.epoch * lr_schedule.steps + progress.step
            raise diagnosis.diverged(config, run.backend.precision, taken, folder) from None
    return folder


def _initial_arrays(run: Run, engine: Engine) -> Arrays:
    if run.checkpoint:
        return changes.continued_arrays(run.checkpoint, engine.lr_schedule)
    return starting_arrays(run.config, run.dataset, engine.network, run.pretrained)


def _load_engine(run: Run, config: Config, probe: Probe | None) -> LoadedEngine:
    engine = plan_engine(config, run.dataset, run.backend, run.world)
    if probe:
        return LoadedEngine(engine, run.backend, probe.arrays)
    if run.checkpoint or run.pretrained or run.backend.is_cpu:
        return LoadedEngine(engine, run.backend, _initial_arrays(run, engine))
    with ThreadPoolExecutor(1) as thread:  # new weights are drawn while the steps are loaded
        return LoadedEngine(engine, run.backend, thread.submit(_initial_arrays, run, engine))


def _open_features(run: Run, loaded: LoadedEngine, progress: Progress) -> None:
    """Runs the frozen layers, and counts their time as part of the epoch that comes next."""
    lr_schedule, caches = loaded.engine.lr_schedule, loaded.engine.caches
    if progress.epoch >= lr_schedule.epochs or not caches:
        return
    # A run that stopped while it validated goes on in the phase of its epoch's last step.
    step, started = min(progress.step, lr_schedule.steps - 1), time.perf_counter()
    loaded.open_features(progress.epoch * lr_schedule.steps + step)
    progress.seconds += (seconds := time.perf_counter() - started)
    run.logger.info(describe_pass(max(cache.computed for cache in caches), seconds))


def _run_epochs(
    run: Run, loaded: LoadedEngine, record: Record, progress: Progress, writer: CheckpointWriter
) -> None:
    """Advances `progress` to the run's end, or raises Interrupt on every rank."""
    config, world, resumed = run.config, run.world, run.checkpoint
    train, lr_schedule = config.train, loaded.engine.lr_schedule

    # These must not refer to the trainer: that cycle would keep the engine's memory from `finish`.
    def snapshot(is_finished: bool, queued: Download | None) -> Snapshot:
        download, others = queued or loaded.download(), run.dataset.record
        if resumed and resumed.record.progress.position == progress.position:
            others = others | calibration_of(resumed)  # which holds until the weights change
        now = replace(progress, history=list(progress.history), finished=is_finished)
        return Snapshot(replace(record, progress=now), lambda: download() | others)

    def save(is_best: bool, is_finished: bool, download: Download | None = None) -> None:
        names = _file_names(is_best)
        world.on_rank_zero(lambda: writer.save(snapshot(is_finished, download), names))

    fold, folds = config.data.fold, config.data.folds
    among = (fold, folds) if run.cross_validation and fold and folds else None
    bar = RunBar(progress, lr_schedule, among, hidden=world.rank > 0)
    trainer = Trainer(config, loaded, run.dataset.validation, progress, save, bar.update)
    with on_stop_signal(trainer.request_stop), closing(bar):
        if resumed and (run.changes or not run.in_place or resumed.path.name != folders.LAST):
            # So that a kill in the first epoch does not undo the resume.
            save(False, trainer.is_finished)
        if config.report and world.rank == 0:
            import_report_early()
        for row, is_best in trainer.epochs():
            run.logger.log_epoch(row, lr_schedule.epochs, is_best and train.metric != "last")
    if number := trainer.agreed_signal():
        raise Interrupt(number)
    if train.patience and trainer.out_of_patience:
        reason = f"{counted(train.patience, 'epoch')} brought no better {train.metric}"
        run.logger.info(f"stopping early: {reason}; a larger train.patience goes on")


def _file_names(is_best: bool) -> list[str]:
    return [folders.BEST, folders.LAST] if is_best else [folders.LAST]


def _record(run: Run, lr_schedule: LrSchedule, probe: Probe | None) -> Record:
    config, dataset = run.config, run.dataset
    return Record(
        name=config.name,
        source=config.source,
        config=config.to_yaml(),
        overrides=config.overrides,
        classes=dataset.classes,
        preprocessing=dataset.preprocessing,
        fingerprint=dataset.fingerprint,
        optimizers={name: spec.optimizer for name, spec in lr_schedule.optimizer_specs.items()},
        progress=Progress(),
        choices=_choices(run, probe),
    )
