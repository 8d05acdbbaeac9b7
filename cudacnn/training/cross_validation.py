"""K-fold cross-validation: an ordinary run for each fold, then the out-of-fold predictions.

A fold's images are its run's validation split. The run keeps its last epoch, so that they do not
choose the checkpoint that they score.
"""

import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.data.provenance import Provenance
from cudacnn.errors import InputError, Stopped
from cudacnn.inference.model import Model
from cudacnn.inference.out_of_fold import OutOfFold
from cudacnn.kernels.backend import Backend
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import read_checkpoint
from cudacnn.system.console import table
from cudacnn.system.distributed import init_process_group
from cudacnn.system.signals import Interrupt
from cudacnn.training import changes, session
from cudacnn.training.logger import RunLogger
from cudacnn.training.preparation import Run, prepare_run
from cudacnn.training.resuming import newest_checkpoint, resume_command

# The table's headings, by the attribute of `Scores` that each shows. The loss follows them.
SHARES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "F1"}
MULTILABEL_SHARES = {"mean_average_precision": "mAP", "f1": "mean F1", "accuracy": "all right"}


class CrossValidation:
    """Trains the folds in turn. As for one run, every check comes before anything is written."""

    def __init__(self, config: Config, device: str, output: Path | None, resuming: bool) -> None:
        assert config.data.folds
        self.config, self.device, self.output, self.resuming = config, device, output, resuming
        self.folds, self.world = range(1, config.data.folds + 1), init_process_group()
        self.world.require_same(folds=config.data.folds, folder=output and output.resolve())
        self.logger = RunLogger(self.world.rank > 0, tensorboard=False)
        if output:
            folders.require_free(output, resuming)
            for fold in self.folds:
                if checkpoint := newest_checkpoint(folders.fold_folder(output, fold)):
                    changes.accepted_changes(checkpoint, self._fold_config(fold))

    def run(self) -> Path:
        earlier: list[Provenance] = []
        run = self._prepare(1, self.output, earlier)
        session.check(run)
        first, held_out = run.dataset, []
        with ExitStack() as stack:
            folder = self.world.on_rank_zero(lambda: self._prepare_folder(stack))
            try:
                for fold in self.folds:
                    if fold > 1:
                        del run  # frees its images and its device first
                        run = self._prepare(fold, folder, earlier)
                    held_out.append(_train(run, folder, first))
                    earlier.append(Provenance.of(run.config.data, run.dataset))
                backend = run.backend
                self.world.on_rank_zero(lambda: self._finish(folder, backend, first, held_out))
            except Interrupt as interrupt:  # between two folds, or after the last
                command = resume_command(folder, self.device)
                raise Stopped(interrupt.number, f"stopped and saved. To go on: {command}") from None
        return folder

    def _fold_config(self, fold: int) -> Config:
        data = self.config.data.model_copy(update={"fold": fold})
        train = self.config.train.model_copy(update={"metric": "last"})
        return replace(self.config, data=data, train=train, report=False)

    def _prepare(self, fold: int, folder: Path | None, earlier: list[Provenance]) -> Run:
        output = folder and folders.fold_folder(folder, fold)
        checkpoint = newest_checkpoint(output) if output else None
        config = self._fold_config(fold)
        return prepare_run(config, self.device, output, checkpoint, earlier_folds=earlier)

    def _prepare_folder(self, stack: ExitStack) -> Path:
        folder = stack.enter_context(folders.claim(self.output, self.config.name))
        folders.require_free(folder, self.resuming)
        folders.write_config(folder, self.config)
        stack.enter_context(self.logger.log_to(folder, 0))
        return folder

    def _finish(
        self, folder: Path, backend: Backend, dataset: Dataset, held_out: list[DataSplit]
    ) -> None:
        paths = [folders.fold_folder(folder, fold) / folders.LAST for fold in self.folds]
        models = [Model(read_checkpoint(path), backend) for path in paths]
        result = OutOfFold.predict(models, held_out, dataset.test_is_carved)
        self.logger.info(_scores_table(result), wrap=False)
        share = f"{result.disagreements:,} of the {len(result.split):,}"
        what = "sets of labels" if result.scores.multilabel else "labels"
        self.logger.info(f"{share} {what} differ from their out-of-fold prediction")
        if self.config.report:
            from cudacnn.report import write_folds_report

            write_folds_report(folder / folders.REPORT, models, dataset, result)
        result.write_csv(folder / folders.OUT_OF_FOLD, dataset.classes)  # marks it as finished


def _train(run: Run, folder: Path, first: Dataset) -> DataSplit:
    """Trains a fold, and returns its held-out images as rows of the first fold's array."""
    if _contents(run.dataset) != _contents(first):
        problem = "the data has changed since the first fold began, so the folds would overlap"
        raise InputError(f"{problem}; undo that, or start a new run")
    output = folders.fold_folder(folder, run.config.data.fold or 1)
    session.train(replace(run, output=output, cross_validation=folder))
    assert run.dataset.validation
    return replace(run.dataset.validation, images=first.train.images)


def _contents(dataset: Dataset) -> tuple[str, str | None]:
    """Fingerprints of what every fold must share: the images to divide, and the test split."""
    assert dataset.validation
    # A student's unlabelled photos come last. Each fold leaves out the copies of its own images.
    labelled = dataset.train.select(np.arange(len(dataset.train) - len(dataset.unlabelled or ())))
    pool = DataSplit.joined([labelled, dataset.validation])
    in_order = pool.select(pool.rows.argsort())
    return in_order.fingerprint(dataset.preprocessing.layout), dataset.fingerprint.get("test")


def _scores_table(result: OutOfFold) -> str:
    folds, shares = result.fold_scores, MULTILABEL_SHARES if result.scores.multilabel else SHARES
    values = [[getattr(scores, metric) for metric in (*shares, "loss")] for scores in folds]
    rows = [(fold, f"{len(folds[fold - 1].labels):,}", row) for fold, row in enumerate(values, 1)]
    spreads = [
        (name, "", list(map(function, zip(*values, strict=True))))
        for name, function in (("mean", statistics.mean), ("std", statistics.stdev))
    ]
    formats = [*[".2%"] * len(shares), ".4f"]
    cells = [[name, n, *map(format, row, formats)] for name, n, row in (*rows, *spreads)]
    return table(["fold", "images", *shares.values(), "loss"], cells)
