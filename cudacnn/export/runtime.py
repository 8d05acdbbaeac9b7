"""An exported file as a model for `test` and `predict`, run by ONNX Runtime."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cudacnn.config import VoteOptions
from cudacnn.data.options import DataOptions
from cudacnn.data.provenance import Provenance
from cudacnn.data.splits.run_images import RunImages
from cudacnn.errors import Failure, InputError
from cudacnn.inference.predictor import Answers, require_finite
from cudacnn.inference.voting import VoteTotals
from cudacnn.kernels.host import thread_count
from cudacnn.runs.calibration import Calibration, HeldOutPredictions
from cudacnn.runs.checkpoint import Checkpoint
from cudacnn.runs.weights import export_record, held_out_digest, source_checkpoint
from cudacnn.system.console import progress_bar, say

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

SMALLEST = np.finfo(np.float32).tiny


def open_session(exported: bytes) -> "InferenceSession":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its builds report home by default
    try:
        import onnxruntime
    except ImportError:
        advice = "run `pip install onnxruntime`, or use a Python that it supports"
        raise Failure(f"ONNX files are checked and run by ONNX Runtime: {advice}") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    return onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])


class ExportedModel:
    """A `Predictor` for an ONNX file. What it knows of its training comes from its checkpoint."""

    device, vote, batch_size = "cpu, ONNX Runtime", VoteOptions(), 16

    def __init__(self, path: Path, session: "InferenceSession") -> None:
        self.path, self._session = path, session
        metadata = session.get_modelmeta().custom_metadata_map
        if "preprocessing" not in metadata:
            problem = f"{path} does not say how to prepare its images"
            raise InputError(f"{problem}: only files that cudacnn 0.3 or later exported do")
        self._record = record = export_record(path, metadata)
        self.classes, self.preprocessing = record.classes, record.preprocessing
        self.thresholds = np.full(len(self.classes), record.thresholds, float)  # NaN for None
        self.class_weights = np.ones(len(self.classes))
        self._outputs = [output.name for output in session.get_outputs()]
        self.multilabel = "labels" in self._outputs

    @staticmethod
    def open(path: Path) -> "ExportedModel":
        try:
            session = open_session(path.read_bytes())
        except (Failure, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(f"cannot open {path} as an ONNX file ({error})") from None
        return ExportedModel(path, session)

    @property
    def notes(self) -> Iterator[str]:
        """How the file's answers may differ from its run's."""
        if "novelty" not in self._outputs:
            yield f"{self.path} was exported without --unknown, so it flags no image as unknown"
        for name, threshold in zip(self.classes, self.thresholds, strict=True):
            if not (self.multilabel or np.isnan(threshold)):
                yield f"{self.path} decides `{name}` by a threshold of {threshold:.4g}"

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        return source_checkpoint(self.path, self._record)

    @property
    def is_best_of_run(self) -> bool:
        return bool(self._checkpoint and self._checkpoint.config.train.metric != "last")

    def held_out_predictions(self) -> HeldOutPredictions:
        """Its checkpoint's, unless they are now those of other weights."""
        calibration = Calibration.from_tensors(self._checkpoint.arrays if self._checkpoint else {})
        if not calibration.held_out or held_out_digest(calibration) != self._record.held_out_digest:
            raise InputError(
                f"{self.path} has no predictions on held-out images to choose a threshold on: its "
                "run had none, has changed or is gone. Give --recall or --precision to `export`"
            )
        return calibration.held_out

    @functools.cached_property
    def provenance(self) -> Provenance:
        if self._checkpoint:
            return self._checkpoint.provenance
        say(
            f"The checkpoint that {self.path} came from is gone or was replaced, so cudacnn cannot "
            "tell whether it was trained on the images that are scored"
        )
        options = DataOptions(multilabel=self.multilabel)
        return Provenance(options, self.preprocessing, self.classes, {}, RunImages.unknown())

    def views(self, vote: VoteOptions | None) -> int:
        return 1

    def answers(
        self,
        images: np.ndarray,
        rows: np.ndarray,
        vote: VoteOptions | None = None,
        quiet: bool = False,
        statistics: np.ndarray | None = None,
    ) -> Answers:
        size, parts = self.batch_size, []
        with progress_bar(len(rows), "scoring", hidden=quiet) as bar:
            for chunk in np.split(rows, range(size, len(rows), size)):
                parts.append(self._run(images[chunk]))
                bar.update(len(chunk))
        outputs = dict(
            zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True)
        )
        require_finite(self, probabilities := outputs["probabilities"])
        logits = np.log(probabilities.clip(SMALLEST))
        if self.multilabel:
            logits -= np.log((1 - probabilities).clip(SMALLEST))
        totals = VoteTotals.of(logits[None], np.ones(1), self.multilabel)
        return Answers(totals, outputs.get("novelty", np.zeros(len(rows))))

    def _run(self, stored: np.ndarray) -> list[np.ndarray]:
        [images] = self._session.get_inputs()
        batch = np.moveaxis(stored, -1, 1).astype(np.float32) / self.preprocessing.full_scale
        return self._session.run(None, {images.name: batch.reshape(-1, *images.shape[1:])})
