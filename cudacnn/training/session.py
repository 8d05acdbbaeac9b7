"""One run, from its config to its folder of results."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset, load_dataset
from cudacnn.data.sources import Source
from cudacnn.data.summary import MAX_SKIPPED_LINES, SKIPPED_FILE
from cudacnn.errors import InputError, Stopped
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.kernels.backend import Backend
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint, Progress, Record, read_checkpoint
from cudacnn.runs.history import best_row
from cudacnn.system.console import COLUMNS, counted, duration
from cudacnn.system.devices import open_device
from cudacnn.system.distributed import init_process_group, stop_advice
from cudacnn.system.files import replace_file, write_csv
from cudacnn.system.signals import Interrupt, on_stop_signal
from cudacnn.training import changes, diagnosis, resuming
from cudacnn.training.checkpoint_writer import CheckpointWriter, Download, NotFinite, Snapshot
from cudacnn.training.logger import RunLogger
from cudacnn.training.precompiling import precompiling
from cudacnn.training.run_bar import RunBar
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.trainer import Trainer
from cudacnn.training.weights.pretrained import Pretrained, load_pretrained
from cudacnn.training.weights.starting import starting_arrays, with_normalisation


class Session:
    """Every check that can refuse the run comes before anything is written to disk."""

    def __init__(
        self,
        config: Config,
        device: str,
        output: Path | None,
        checkpoint: Checkpoint | None = None,
        quiet: bool = False,
    ) -> None:
        self.config, self.device, self.output, self.checkpoint = config, device, output, checkpoint
        self.world = init_process_group()
        self._cross_validation: Path | None = None
        self._require_one_run()
        self.in_place = bool(checkpoint and output and resuming.is_own(checkpoint, output))
        if output:
            folders.require_free(output, self.in_place)
        self.changes = changes.accepted_changes(checkpoint, config) if checkpoint else []
        self.logger = RunLogger(quiet or self.world.rank > 0, config.tensorboard)
        self.pretrained: Pretrained | None = None
        self.dataset = self._load_data()
        self.world.require_same(device=type(self.backend).__name__, data=self.dataset.fingerprint)
        saved = checkpoint.record.progress if checkpoint else Progress()
        self.progress = saved.model_copy(deep=True)

    @functools.cached_property
    def backend(self) -> Backend:
        """Opened late, so that a GPU starts while the data is read, but before any long wait."""
        backend = open_device(self.device, self.config.train, self.world)
        ranks = f", on {self.world.size} ranks" if self.world.size > 1 else ""
        self.logger.info(f"device: {backend.description}{ranks}")
        return backend

    def _require_one_run(self) -> None:
        """A launcher may start tasks that are meant as separate runs, which must not merge."""
        if self.world.size > 1:
            settings = changes.flattened(self.config)
            settings.pop("data.path", None)  # each machine may have its own copy
            self.world.require_same(
                **settings,
                folder=(self.output or folders.RESULTS / self.config.name).resolve(),
                checkpoint=self.checkpoint and self.checkpoint.record.progress.position,
            )

    def _load_data(self) -> Dataset:
        def before_slow_work(source: Source | None) -> None:
            if not self.backend.is_cpu:
                stack.enter_context(precompiling(config, source, self.backend, self.world))

        config = self.config
        if config.train.weights and not self.checkpoint:
            _ = self.backend  # a broken install is reported before the download
            self.pretrained = load_pretrained(config, config.train.weights)
        with ExitStack() as stack:
            dataset = load_dataset(
                config.data,
                resumed=self.checkpoint.provenance if self.checkpoint else None,
                ancestor=self.pretrained.provenance if self.pretrained else None,
                before_slow_work=before_slow_work,
            )
        scored = {"train.patience": config.train.patience, "vote.every": config.vote.every}
        for key, value in scored.items():
            if value and not dataset.validation:
                raise config.error(key, f"`{key}` needs a validation split")
        if self.checkpoint:
            changes.require_same_data(self.checkpoint, dataset)
            return replace(dataset, preprocessing=self.checkpoint.record.preprocessing)
        if self.pretrained and not config.data.normalize:
            return with_normalisation(dataset, self.pretrained)
        return dataset

    def check(self) -> None:
        """Makes the last checks that could refuse the run, and writes nothing."""
        self._initial_arrays(plan_engine(self.config, self.dataset, self.backend, self.world))

    def _initial_arrays(self, engine: Engine) -> dict[str, np.ndarray]:
        if self.checkpoint:
            return changes.continued_arrays(self.checkpoint, engine.lr_schedule)
        return starting_arrays(self.config, self.dataset, engine.network, self.pretrained)

    def run(self) -> Path:
        engine = plan_engine(self.config, self.dataset, self.backend, self.world)
        if self.checkpoint or self.pretrained or self.backend.is_cpu:
            engine.load(self.backend, self._initial_arrays(engine))
        else:  # new weights are drawn while the images are uploaded
            with ThreadPoolExecutor(1) as thread:
                engine.load(self.backend, thread.submit(self._initial_arrays, engine))
        with ExitStack() as stack:
            self.folder = self.world.on_rank_zero(lambda: self._prepare_folder(stack))
            self._log_setup(engine)
            self._open_features(engine)
            scores = self._train(engine)
            del engine  # the report needs the device's memory
            try:
                self.world.on_rank_zero(lambda: self._finish(scores))
            except Interrupt as interrupt:
                raise self._stopped(interrupt.number) from None
        return self.folder

    def run_as_fold_of(self, cross_validation: Path) -> None:
        """Its bar and its advice on resuming are then those of the whole cross-validation."""
        self._cross_validation = cross_validation
        self.output = folders.fold_folder(cross_validation, self.config.data.fold or 1)
        self.run()

    def _prepare_folder(self, stack: ExitStack) -> Path:
        """Locks the folder and checks it again, since another process may have written there."""
        folder = stack.enter_context(folders.claim(self.output, self.config.name))
        folders.require_free(folder, self.in_place)
        if self.checkpoint and resuming.is_behind(self.checkpoint, folder):
            later = f"{folder / folders.LAST} is later than the checkpoint to resume"
            raise InputError(f"{later}: resume that, or choose another --output")
        folders.write_config(folder, self.config)
        if self.dataset.skipped:
            write_csv(folder / SKIPPED_FILE, [("path", "reason"), *self.dataset.skipped])
        CheckpointWriter(folder).write_metrics(self.progress.history)
        if (
            self.checkpoint
            and not self.in_place
            and (best := resuming.best_so_far(self.checkpoint))
        ):
            replace_file(folder / folders.BEST, best.read_bytes())
        stack.enter_context(self.logger.log_to(folder, self.progress.epoch))
        return folder

    def _log_setup(self, engine: Engine) -> None:
        dataset, lr_schedule, info = self.dataset, engine.lr_schedule, self.logger.info
        splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
        counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        info(f"data: {counts} images in {len(dataset.classes)} classes")
        if not self._cross_validation or self.config.data.fold == 1:  # once is enough
            for line in dataset.summary:
                info(line.replace("; ", ";\n  ") if len(line) > COLUMNS else line)
            for line in dataset.findings:
                info(line)
        if len(dataset.skipped) > MAX_SKIPPED_LINES:
            info(f"{self.folder / SKIPPED_FILE} lists every skipped file")
        plan = f"{counted(lr_schedule.epochs, 'epoch')} of {counted(lr_schedule.steps, 'step')}"
        info(f"run: {self.folder}, {engine.network.parameter_count:,} parameters, {plan}")
        if self.pretrained:
            given = self.pretrained.parameters_for(self.config, engine.network, dataset.classes)
            fresh = [p.layer for p in engine.network.parameters.values() if p.name not in given]
            new_layers = ", ".join(dict.fromkeys(fresh)) or "none"
            info(f"weights: {self.pretrained.source}; new layers: {new_layers}")
        if self.config.train.freeze == "auto" and lr_schedule.frozen_parts:
            trained = (
                "only the head"
                if "late" in lr_schedule.frozen_parts
                else "the last stage and the head"
            )
            info(f"training {trained}; train.freeze=none trains the whole network")
        if self.world.size > 1 and (advice := stop_advice()):
            info(advice)
        for change in self.changes:
            info(f"applying the change {change}")
        if self.checkpoint and self.progress.epoch < lr_schedule.epochs:
            rate = lr_schedule.rate(self.progress.epoch * lr_schedule.steps + self.progress.step)
            info(f"resuming {self.progress.position}, where this schedule's rate is {rate:.2e}")
        elif self.checkpoint:
            info("this run has finished; a larger train.epochs extends it")

    def _open_features(self, engine: Engine) -> None:
        progress, lr_schedule, started = self.progress, engine.lr_schedule, time.perf_counter()
        if progress.epoch >= lr_schedule.epochs or not engine.caches:
            return
        # A run that stopped while it validated goes on in the phase of its epoch's last step.
        step = min(progress.step, lr_schedule.steps - 1)
        engine.open_features(progress.epoch * lr_schedule.steps + step)
        computed = max(cache.computed for cache in engine.caches)
        seconds = duration(time.perf_counter() - started)
        work = f"computed once, for {counted(computed, 'view')}, in {seconds}"
        self.logger.info(f"frozen layers: {work if computed else 'their outputs are cached'}")

    def _train(self, engine: Engine) -> Scores | None:
        """Returns the best epoch's validation scores, if it has them."""
        train, world = self.config.train, self.world
        writer = CheckpointWriter(self.folder, train.save_every, engine.state.saved_bytes)
        record, progress = self._record(engine), self.progress

        def snapshot(queued: Download | None) -> Snapshot:
            download = queued or engine.download()
            now = {"history": list(progress.history), "finished": trainer.is_finished}
            frozen = progress.model_copy(update=now)
            current = record.model_copy(update={"progress": frozen})
            return Snapshot(current, lambda: download() | self.dataset.record)

        def save(is_best: bool, download: Download | None = None) -> None:
            world.on_rank_zero(lambda: writer.save(snapshot(download), is_best))

        data = self.config.data
        fold = (
            (data.fold, data.folds) if self._cross_validation and data.fold and data.folds else None
        )
        bar = RunBar(progress, engine.lr_schedule, fold, hidden=world.rank > 0)
        trainer = Trainer(self.config, engine, self.dataset.validation, progress, save, bar.update)
        try:
            with on_stop_signal(trainer.request_stop), closing(bar), closing(writer):
                if self.checkpoint and (self.changes or not self._is_last(self.checkpoint)):
                    save(False)  # so that a kill in the first epoch does not undo the resume
                for row, is_best in trainer.epochs():
                    self.logger.log_epoch(
                        row, engine.lr_schedule.epochs, is_best and train.metric != "last"
                    )
                world.on_rank_zero(writer.close)
        except NotFinite:
            taken = progress.epoch * engine.lr_schedule.steps + progress.step
            raise diagnosis.diverged(
                self.config, engine.state.precision, taken, self.folder
            ) from None
        if writer.metrics_in_use:
            self.logger.info(
                f"{self.folder / folders.METRICS} is open in another program, so it lacks the last "
                f"epochs. Close it, and then run: {self._resume_command()}",
                wrap=False,
            )
        if number := trainer.agreed_signal():
            raise self._stopped(number)
        if train.patience and trainer.out_of_patience:
            reason = f"{counted(train.patience, 'epoch')} brought no better {train.metric}"
            self.logger.info(f"stopping early: {reason}; a larger train.patience goes on")
        return trainer.best_scores

    def _is_last(self, checkpoint: Checkpoint) -> bool:
        return self.in_place and checkpoint.path.name == folders.LAST

    def _record(self, engine: Engine) -> Record:
        config, dataset = self.config, self.dataset
        return Record(
            name=config.name,
            source=config.source,
            config=config.to_yaml(),
            overrides=config.overrides,
            classes=dataset.classes,
            preprocessing=dataset.preprocessing,
            fingerprint=dataset.fingerprint,
            optimizers={
                name: each.optimizer for name, each in engine.lr_schedule.optimizer_specs.items()
            },
            progress=self.progress,
        )

    def _resume_command(self) -> str:
        path = self._cross_validation or self.folder / folders.LAST
        return resuming.resume_command(path, self.device)

    def _stopped(self, number: int) -> Stopped:
        where = self.progress.position
        return Stopped(number, f"stopped and saved {where}. To go on: {self._resume_command()}")

    def _finish(self, scores: Scores | None) -> None:
        dataset, history = self.dataset, self.progress.history
        row = best_row(history, self.config.train.metric) or history[-1]
        if warning := diagnosis.chance_warning(row, (dataset.validation or dataset.train).labels):
            self.logger.info(warning)
        report, last = self.folder / folders.REPORT, self.folder / folders.LAST
        is_reported = report.exists() and report.stat().st_mtime_ns >= last.stat().st_mtime_ns
        if self.config.report and not is_reported:
            from cudacnn.report import write_report

            model = Model(read_checkpoint(folders.find_model(self.folder)), self.backend)
            write_report(report, model, dataset, history, scores)
