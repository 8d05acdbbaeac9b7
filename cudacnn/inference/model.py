"""A trained model on a device, ready to label images."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cudacnn.data import prepare
from cudacnn.errors import Failure, InputError
from cudacnn.inference.evaluator import Evaluator, even_batch
from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.layers.plan import State
from cudacnn.pipeline.image_store import Streamed
from cudacnn.pipeline.network import build_network
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.folders import find_model
from cudacnn.system.console import progress_bar
from cudacnn.system.devices import USABLE, open_device

Image = str | os.PathLike[str] | np.ndarray
LARGEST_BATCH = 512  # by default; more gains little, and the training batch may not fit here


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]


class Model:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.checkpoint, self.backend = checkpoint, backend
        self.config, self.classes = checkpoint.config, checkpoint.record.classes
        self.preprocessing = checkpoint.record.preprocessing
        self.transform = InputTransform(self.preprocessing, self.config.augment)
        self.network = build_network(self.config, self.transform, len(self.classes))
        for name, parameter in self.network.parameters.items():
            if name not in checkpoint.arrays or checkpoint.arrays[name].shape != parameter.shape:
                raise InputError(f"{checkpoint.path} is damaged: `{name}` does not fit its network")
        self._state = State(self.network, backend.precision)
        self._state.upload(backend, checkpoint.arrays)
        self._evaluators: dict[tuple[int, tuple[str, ...]], Evaluator] = {}

    @staticmethod
    def open(model: str | Path | None, device: str) -> "Model":
        checkpoint = read_checkpoint(find_model(model))
        return Model(checkpoint, open_device(device, checkpoint.config.train))

    def predict(self, images: Image | Iterable[Image], vote: bool = False) -> list[Prediction]:
        """`images` are paths, or arrays of RGB or grey pixels (height x width x channels)."""
        if isinstance(images, np.ndarray):
            each: Iterable[Image] = self._unstacked(images)
        elif isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
            each = [images]
        else:
            each = images
        return self.predict_stored([prepare(image, self.preprocessing) for image in each], vote)

    def predict_stored(self, stored: Sequence[np.ndarray], vote: bool = False) -> list[Prediction]:
        if not len(stored):
            return []
        vote_totals = self.vote_totals(np.stack(stored), np.arange(len(stored)), vote)
        predictions = []
        for row in vote_totals.scores(self.config.vote.mode if vote else "soft"):
            probabilities = dict(zip(self.classes, row.tolist(), strict=True))
            predictions.append(Prediction(self.classes[row.argmax()], probabilities))
        return predictions

    def voting(self, vote: bool) -> VotingViews:
        return VotingViews.of(self.transform, self.config.vote if vote else None)

    def vote_totals(
        self, images: np.ndarray, rows: np.ndarray, vote: bool = False, batch: int | None = None
    ) -> VoteTotals:
        with progress_bar(len(rows), "scoring") as bar:
            evaluator = self._evaluator(images, len(rows), batch)
            vote_totals = evaluator.vote_totals(rows, self.voting(vote), bar.update)
        if not np.isfinite(vote_totals.probabilities).all():
            raise Failure(f"{self.checkpoint.path} gives outputs that are not finite")
        return vote_totals

    def activations(self, images: np.ndarray, layers: Sequence[str]) -> list[np.ndarray]:
        """Each head's logits, then those layers' outputs, for stored images: N x D x H x W x C."""
        evaluator = self._evaluator(images, len(images), None, tuple(layers))
        batches = evaluator.outputs(np.arange(len(images)), self.voting(False).views)
        return [np.concatenate(parts, axis=1)[0] for parts in zip(*batches, strict=True)]

    def _unstacked(self, array: np.ndarray) -> list[np.ndarray]:
        """One image, or a stack of them. N x H x W is told from H x W x C by its last length."""
        depth, _, _, channels = self.preprocessing.shape
        axes = 2 if depth == 1 else 3
        if array.ndim != axes + 1:
            return list(array) if array.ndim > axes else [array]
        if array.shape[-1] in (1, 3, 4, channels):
            return [array]
        if len(array) == channels > 1:
            cure = "put the channels last, or give a list of grey images"
            raise InputError(f"an array of shape {array.shape} may have its channels first: {cure}")
        return list(array)

    def _evaluator(
        self, images: np.ndarray, count: int, batch: int | None, keep: tuple[str, ...] = ()
    ) -> Evaluator:
        train = self.config.train
        usual = min(math.ceil(train.batch_size / train.accumulate), LARGEST_BATCH)
        size = even_batch(count, batch or usual)
        if (size, keep) not in self._evaluators:
            self._evaluators = {}  # frees the last one's memory first
            self._evaluators[size, keep] = self._fitting(images, size, keep)
        evaluator = self._evaluators[size, keep]
        evaluator.store.images = images
        return evaluator

    def _fitting(self, images: np.ndarray, batch: int, keep: tuple[str, ...]) -> Evaluator:
        """Results do not depend on the batch size, so it may shrink to fit."""
        evaluator = Evaluator(self._state, self.transform, Streamed(images, batch), batch, keep)
        room = USABLE * self.backend.free_bytes()
        if batch > 1 and self.backend.footprint(evaluator.programs) > room:
            return self._fitting(images, batch // 2, keep)
        evaluator.bind(self.backend, self.backend.load(evaluator.programs))
        return evaluator
