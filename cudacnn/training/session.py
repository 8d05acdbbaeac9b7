"""One run, from its config to its folder of results."""

import contextlib
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudacnn import runs
from cudacnn.checkpoint import HELD_OUT, SEEN, Checkpoint, Progress, Record, read_checkpoint
from cudacnn.config import Config
from cudacnn.data import Dataset, load_dataset
from cudacnn.devices import open_device
from cudacnn.errors import Failure, Stopped
from cudacnn.kernels.backend import Backend
from cudacnn.model import Model
from cudacnn.pretrained import Pretrained, load_pretrained
from cudacnn.team import join_team
from cudacnn.training import diagnosis, resuming
from cudacnn.training.engine import Engine, fitting_engine
from cudacnn.training.journal import Journal
from cudacnn.training.saver import NotFinite, Saver, Snapshot, write_metrics
from cudacnn.training.starting import starting_arrays, with_normalisation
from cudacnn.training.trainer import Trainer, best_row


class Diverged(Failure):
    pass


def start(config: Config, output: str | Path | None, device: str) -> Path:
    return Session(config, device).run(Path(output) if output else None, is_new=True)


def resume(resumption: resuming.Resumption, device: str) -> Path:
    checkpoint, folder = resumption.checkpoint, resumption.folder
    at_home = checkpoint and folder and checkpoint.path.parent.resolve() == folder.resolve()
    return Session(resumption.config, device, checkpoint).run(folder, is_new=not at_home)


class Session:
    def __init__(self, config: Config, device: str, checkpoint: Checkpoint | None = None) -> None:
        self.config, self.checkpoint, self.team = config, checkpoint, join_team()
        changes = resuming.accepted_changes(checkpoint, config) if checkpoint else []
        self.backend: Backend = open_device(device, config.train, self.team)
        self.journal = Journal(silent=self.team.rank > 0)
        ranks = f", on {self.team.size} ranks" if self.team.size > 1 else ""
        self.journal.note(f"device: {self.backend.description}{ranks}")
        for change in changes:
            self.journal.note(f"applying the change {change}")
        self.pretrained: Pretrained | None = None
        self.dataset = self._load_data()
        self.progress = (
            checkpoint.record.progress.model_copy(deep=True) if checkpoint else Progress()
        )

    def _load_data(self) -> Dataset:
        config, dataset = self.config, load_dataset(self.config.data)
        for key, value in (
            ("train.patience", config.train.patience),
            ("vote.every", config.vote.every),
        ):
            if value and not dataset.validation:
                raise config.error(key, f"`{key}` needs a validation split")
        if self.checkpoint:
            resuming.require_same_data(self.checkpoint, dataset)
            return replace(dataset, preprocessing=self.checkpoint.record.preprocessing)
        if config.train.weights:
            self.pretrained = load_pretrained(config, config.train.weights)
            return (
                dataset if config.data.normalize else with_normalisation(dataset, self.pretrained)
            )
        return dataset

    def run(self, folder: Path | None, is_new: bool) -> Path:
        engine = fitting_engine(self.config, self.dataset, self.backend, self.team)
        if self.checkpoint:
            resuming.require_continuable(self.checkpoint, engine)
            arrays = self.checkpoint.arrays
        else:
            arrays = starting_arrays(self.config, self.dataset, engine.network, self.pretrained)
        with contextlib.ExitStack() as held:
            if self.team.rank == 0:
                folder = held.enter_context(runs.claim(folder, self.config.name))
                if is_new:
                    runs.require_unused(folder)
                runs.write_config(folder, self.config)
                write_metrics(folder, self.progress.history)
                held.enter_context(
                    self.journal.writing_in(folder, self.config.tensorboard, self.progress.epoch)
                )
            self.folder: Path = self.team.broadcast(folder)
            self._introduce(engine)
            engine.load(self.backend, arrays)
            self._train(engine, {key: arrays[key] for key in (SEEN, HELD_OUT)}, is_new)
            del engine  # the report needs the device's memory
            if self.team.rank == 0:
                self._conclude()
        return self.folder

    def _introduce(self, engine: Engine) -> None:
        dataset, timetable, note = self.dataset, engine.timetable, self.journal.note
        splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
        counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        note(f"data: {counts} images in {len(dataset.classes)} classes")
        for finding in dataset.findings:
            note(finding)
        plan = f"{timetable.epochs} epochs of {timetable.steps} steps"
        note(f"run: {self.folder}, {engine.network.parameter_count:,} parameters, {plan}")
        if self.pretrained:
            given = self.pretrained.fitted(self.config, engine.network, dataset.classes)
            fresh = [
                name.rpartition(".")[0] for name in engine.network.parameters if name not in given
            ]
            new_layers = ", ".join(dict.fromkeys(fresh)) or "none"
            note(f"weights: {self.config.train.weights}; new layers: {new_layers}")
        if self.checkpoint and self.progress.epoch < timetable.epochs:
            taken = self.progress.epoch * timetable.steps + self.progress.step
            share, _ = timetable.schedule(np.array([taken]), timetable.total)
            where = f"epoch {self.progress.epoch + 1}, step {self.progress.step}"
            rate = share[0] * self.config.train.base_rate
            note(f"resuming at {where}, where this schedule's rate is {rate:.2e}")
        elif self.checkpoint:
            note("this run has finished; a larger train.epochs extends it")

    def _train(self, engine: Engine, digests: dict[str, np.ndarray], is_new: bool) -> None:
        config, dataset, progress = self.config, self.dataset, self.progress
        record = Record(
            name=config.name,
            source=config.source,
            config=config.to_yaml(),
            overrides=config.overrides,
            classes=dataset.classes,
            preprocessing=dataset.preprocessing,
            fingerprint=dataset.fingerprint,
            optimizers={name: each.optimizer for name, each in engine.timetable.learners.items()},
            progress=progress,
        )
        saver = Saver(self.folder)

        def save(is_best: bool) -> None:
            if self.team.rank == 0:
                download = engine.state.download(self.backend)
                now = progress.model_copy(update={"history": list(progress.history)})
                snapshot = Snapshot(
                    record.model_copy(update={"progress": now}), lambda: download() | digests
                )
                saver.save(snapshot, is_best)

        trainer = Trainer(config, engine, dataset.validation, progress, save)
        try:
            with trainer.catching_signals(), contextlib.closing(saver):
                if self.checkpoint and is_new:
                    save(False)
                for row, is_best in trainer.epochs():
                    self.journal.epoch(row, engine.timetable.epochs, is_best)
        except NotFinite:
            taken = progress.epoch * engine.timetable.steps + progress.step
            kept = runs.checkpoint_in(self.folder, (runs.LAST, runs.BEST))
            raise Diverged(
                f"the loss or the weights became NaN or infinite by step {taken + 1}: "
                f"{diagnosis.divergence_cause(config, taken)}"
                + (f". The last good checkpoint is {kept}" if kept else "")
            ) from None
        if trainer.stop_signal:
            command = shlex.join(["cudacnn", "train", "--resume", str(self.folder / runs.LAST)])
            where = f"epoch {progress.epoch + 1}, step {progress.step}"
            raise Stopped(trainer.stop_signal, f"stopped and saved at {where}. To go on: {command}")
        if trainer.out_of_patience:
            patience, metric = config.train.patience, config.train.metric
            self.journal.note(f"stopping early: {patience} epochs brought no better {metric}")

    def _conclude(self) -> None:
        dataset, history = self.dataset, self.progress.history
        row = best_row(history, self.config.train.metric) or history[-1]
        scored = dataset.validation or dataset.train
        counts = np.bincount(scored.labels)
        warning = diagnosis.chance_warning(
            row, np.count_nonzero(counts).item(), counts.max() / len(scored), len(scored)
        )
        if warning:
            self.journal.note(warning)
        is_reported = self.checkpoint and self.checkpoint.record.progress.epoch == len(history)
        if self.config.report and not (is_reported and (self.folder / runs.REPORT).exists()):
            from cudacnn.report import write_report

            model = Model(read_checkpoint(runs.find_model(self.folder)), self.backend)
            write_report(self.folder / runs.REPORT, model, dataset, history)
