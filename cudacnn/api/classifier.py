"""What `cudacnn.load` returns."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from cudacnn.config import Config
from cudacnn.data.folders import images_in
from cudacnn.data.preprocessing.preparation import Image
from cudacnn.errors import InputError
from cudacnn.inference import prediction
from cudacnn.inference.model import Model, from_checkpoints
from cudacnn.inference.prediction import Prediction
from cudacnn.inference.predictor import Predictor, class_orders, votes_of
from cudacnn.inference.thresholds import Decision, Targets, decision_for
from cudacnn.runs.history import Row
from cudacnn.runs.models import find_checkpoints, whole_history
from cudacnn.system.console import say

if TYPE_CHECKING:
    from cudacnn.api.arrays import Images, Labels
    from cudacnn.api.testing import Figures, HeldOutSplit
    from cudacnn.export.graph import WeightType


def _open(path: Path, device: str) -> Predictor:
    if path.suffix.lower() != ".onnx":
        return Model.open(path, device)
    from cudacnn.export.runtime import ExportedModel

    if device not in ("auto", "cpu"):
        raise InputError(f"{path} is run by ONNX Runtime on the CPU, not on `{device}`")
    model = ExportedModel.open(path)
    for note in model.notes:
        say(note)
    return model


class Classifier:
    """One trained model, or several that vote. It may be used from several threads at once."""

    def __init__(self, models: Sequence[Predictor]) -> None:
        class_orders(models)  # refuses models of other classes
        self.models, self.classes = list(models), models[0].classes
        self.preprocessing = models[0].preprocessing
        self._decisions: dict[str, Decision] = {}

    @staticmethod
    def open(names: Sequence[str | Path | None], device: str) -> "Classifier":
        paths = [path for name in names or [None] for path in find_checkpoints(name)]
        return Classifier([_open(path, device) for path in paths])

    def __repr__(self) -> str:
        paths = ", ".join(str(model.path) for model in self.models)
        return f"<cudacnn model of {len(self.classes):,} classes: {paths}>"

    @property
    def config(self) -> Config:
        return from_checkpoints(self.models, "`config`")[0].config

    def predict(
        self,
        images: "Image | Iterable[Image]",
        vote: bool = False,
        vote_below: float | None = None,
        *,
        recall: Targets = None,
        precision: Targets = None,
    ) -> list[Prediction]:
        """Labels an image or several: paths, folders, open files, bytes, PIL images or arrays.

        Arrays are grey, RGB or RGBA, with their channels last. `vote` votes over several views.
        `vote_below` does so only for the images whose top probability is below it.
        `recall={"defect": 0.95}` decides that class by the threshold that reaches this figure on
        held-out images, and `precision` likewise.
        """
        votes, decide = votes_of(self.models, vote, vote_below), self.decision(recall, precision)
        chunks = prediction.predict(self.models, self._each(images), votes, decide)
        return [answer for answers, _ in chunks for answer in answers]

    def decision(self, recall: Targets, precision: Targets) -> Decision:
        """Chooses thresholds, and says what they do, once for all the calls that ask for them."""
        if (key := repr((recall, precision))) not in self._decisions:
            self._decisions[key] = decision_for(self.models, recall, precision)
            for note in self._decisions[key].notes:
                say(note)
        return self._decisions[key]

    def embed(self, images: "Image | Iterable[Image]") -> np.ndarray:
        """The head's input, images x features, for the images that `predict` takes."""
        return prediction.embed(from_checkpoints(self.models, "`embed`"), self._each(images))

    def test(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        images: "Images | None" = None,
        labels: "Labels | None" = None,
        split: "HeldOutSplit" = "test",
        vote: bool = False,
        vote_below: float | None = None,
        recall: Targets = None,
        precision: Targets = None,
        csv: str | os.PathLike[str] | None = None,
        report: str | os.PathLike[str] | None = None,
    ) -> "Figures":
        """Returns what `cudacnn test --json` prints.

        It scores the run's own `split`, or else the labelled set at `data`, or else `images`.
        """
        from cudacnn.api.arrays import given_name, saved
        from cudacnn.api.testing import ScoringOptions, score

        path, table, page = (None if each is None else Path(each) for each in (data, csv, report))
        name_of: Callable[[str], str] = str
        with contextlib.ExitStack() as stack:
            if images is not None or labels is not None:
                if path:
                    raise InputError("give either a path, or images= and labels=")
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                classes = self.classes if self.models[0].multilabel else ()
                path = stack.enter_context(saved(images, labels, folder, classes))
                name_of = functools.partial(given_name, path)
            options = ScoringOptions(path, split, vote, vote_below, recall, precision, table, page)
            return score(self.models, options, name_of)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        weights: "WeightType" = "fp32",
        recall: Targets = None,
        precision: Targets = None,
        unknown: bool = False,
        data: str | os.PathLike[str] | None = None,
    ) -> str:
        """Writes FILE.onnx, or the weights alone as FILE.safetensors, and describes the file.

        `weights` may be "fp16" or "int8", which are checked on held-out images, or on `data`.
        `recall`, `precision` and `unknown` add outputs to an ONNX file.
        """
        from cudacnn.api.exporting import ExportOptions, export_checkpoint

        checkpoint = from_checkpoints(self.models, "`export`")[0].checkpoint
        if len(self.models) > 1:
            problem = f"a file holds one model, but these are {len(self.models)}"
            raise InputError(f"{problem}; export one of them, such as {checkpoint.path}")
        held_out = None if data is None else Path(data)
        options = ExportOptions(self.decision(recall, precision), weights, unknown, held_out)
        return export_checkpoint(checkpoint, Path(path), options)

    @property
    def history(self) -> list[Row]:
        """The rows of metrics.csv, one an epoch. Of several models, each row has its `model`."""
        return [
            ({"model": index} if len(self.models) > 1 else {}) | row
            for index, model in enumerate(from_checkpoints(self.models, "`history`"))
            for row in whole_history(model.checkpoint)
        ]

    def _each(self, images: "Image | Iterable[Image]") -> list[Image]:
        if hasattr(images, "__array__") and (array := np.asarray(images)).dtype.kind not in "OUS":
            return self._unstacked(array)
        is_one = isinstance(images, str | bytes | bytearray) or hasattr(images, "read")
        given = images if isinstance(images, Iterable) and not is_one else [images]
        each: list[Image] = []
        for image in cast("Iterable[Image]", given):
            if isinstance(image, str | os.PathLike) and os.path.isdir(image):  # noqa: PTH112 (quicker)
                if not (found := images_in(Path(image))):
                    raise InputError(f"there are no images in {image}")
                each += found
            else:
                is_tensor = hasattr(image, "__array__") and not isinstance(image, str | bytes)
                each.append(np.asarray(image) if is_tensor else image)
        return each

    def _unstacked(self, array: np.ndarray) -> list[Image]:
        """One image, or a stack of them. The last axis tells N x H x W from H x W x C."""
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
