"""A checkpoint's model: its answers, its features and its heat maps."""

import functools
import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from cudacnn.config import VoteOptions
from cudacnn.data import DataSplit
from cudacnn.errors import InputError
from cudacnn.inference import novelty
from cudacnn.inference.activation_maps import ActivationMap
from cudacnn.inference.evaluator import Evaluator, OnKept
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.pixel_statistics import pixel_statistics
from cudacnn.inference.predictor import Answers, Predictor, require_finite
from cudacnn.inference.runner import Runner, turns
from cudacnn.inference.thresholds import decision_for
from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.cache import cached_bytes
from cudacnn.layers import DATA
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.plan import State
from cudacnn.pipeline.network import build_network
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.calibration import Calibration, HeldOutPredictions
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint, read_record
from cudacnn.runs.folders import find_model
from cudacnn.system.console import progress_bar
from cudacnn.system.devices import open_device

if TYPE_CHECKING:
    from cudacnn.data.provenance import Provenance

LARGEST_BATCH = 512  # by default; more gains little, and the training batch may not fit here


class Outputs(NamedTuple):
    """What a network computes from the plain view of some images, before any calibration."""

    logits: np.ndarray  # images x classes, or heads x images x classes
    features: np.ndarray  # images x channels: the head's input, averaged over any positions


class Model:
    """A `Predictor` that also has its layers, for heat maps, embeddings and calibration."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, state: State | None = None
    ) -> None:
        """`state` spares an upload, if the device already holds the checkpoint's weights."""
        self.checkpoint, self.path = checkpoint, checkpoint.path
        self.config, self.classes = checkpoint.config, checkpoint.record.classes
        self.multilabel, self.vote = self.config.data.multilabel, self.config.vote
        self.calibration = Calibration.from_tensors(checkpoint.arrays)
        train = self.config.train
        self.batch_size = min(math.ceil(train.batch_size / train.accumulate), LARGEST_BATCH)
        self.preprocessing = checkpoint.record.preprocessing
        self.transform = InputTransform(self.preprocessing, self.config.augment)
        self.network = (
            state.network
            if state
            else build_network(self.config, self.transform, len(self.classes))
        )
        for name, parameter in self.network.parameters.items():
            if name not in checkpoint.arrays or checkpoint.arrays[name].shape != parameter.shape:
                raise InputError(f"{checkpoint.path} is damaged: `{name}` does not fit its network")
        heads = [layer for layer in self.network.layers if isinstance(layer, SoftMax)]
        self.head_input = heads[-1].inputs[0]  # the layer that the deepest head reads
        self._plain_view = VotingViews.of(self.transform, None)
        # Identifies all the layers below the head, if their outputs come from the cache.
        self.trunk_digest: str | None = None
        self._runner = Runner(
            self.network, checkpoint.arrays, self.transform, self.multilabel, backend, state
        )

    @staticmethod
    def open(model: str | Path | None, device: str) -> "Model":
        """Opens the device that the checkpoint's header asks for, while a thread reads the rest."""
        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(read_checkpoint, path := find_model(model))
            try:
                header = Checkpoint(path, read_record(path), {})
                backend = open_device(device, header.config.train)
            finally:
                checkpoint = reading.result()  # damage explains any error in the header
        if checkpoint.record != header.record:  # a run has just replaced the file
            return Model(checkpoint, open_device(device, checkpoint.config.train))
        return Model(replace(checkpoint, parsed=header.config), backend)

    @property
    def backend(self) -> Backend:
        return self._runner.backend

    @property
    def device(self) -> str:
        return self.backend.description

    @property
    def provenance(self) -> "Provenance":
        return self.checkpoint.provenance

    @property
    def thresholds(self) -> np.ndarray:
        own = self.calibration.thresholds if self.multilabel else np.nan
        return np.broadcast_to(own, len(self.classes))

    @property
    def class_weights(self) -> np.ndarray:
        return np.broadcast_to(self.calibration.class_weights, len(self.classes))

    @property
    def calibration(self) -> Calibration:
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self._calibration, self._novelty = calibration, novelty.Novelty(calibration.gaussians)

    @property
    def is_best_of_run(self) -> bool:
        return self.config.train.metric != "last"

    def held_out_predictions(self) -> HeldOutPredictions:
        if not self.calibration.held_out:
            raise InputError(
                f"{self.path} has no predictions on held-out images to choose a threshold on; "
                "if its run has a validation split, `cudacnn train --resume RUN calibrate=true` "
                "adds them"
            )
        return self.calibration.held_out

    @property
    def unknown_warning(self) -> str | None:
        """Why an image that is not flagged may be a stranger all the same."""
        if not self.calibration.gaussians:
            return "A model that is not calibrated flags no image as unknown"
        if self.checkpoint.record.choices.get("freeze", self.config.train.freeze) == "trunk":
            return None
        return (
            "`unknown` is weak in this model: it can miss most images of other things, unless "
            "their colours or textures differ too. Frozen pretrained features flag more"
        )

    @property
    def activation_map(self) -> ActivationMap:
        return self._runner.activation_map

    def view(self, stored: np.ndarray) -> np.ndarray:
        """The part of a stored image that the network sees, with white as 1."""
        start = self.transform.crop // 2
        crop = tuple(map(slice, start, start + self.transform.grid))
        return stored[crop] / self.preprocessing.full_scale

    def normalised(self, stored: np.ndarray) -> np.ndarray:
        """The network's input for a stored image."""
        return (self.view(stored) - self.preprocessing.mean) / self.preprocessing.std

    def voting(self, vote: VoteOptions | None) -> VotingViews:
        return VotingViews.of(self.transform, vote) if vote else self._plain_view

    def views(self, vote: VoteOptions | None) -> int:
        return self.voting(vote).count

    def answers(
        self,
        images: np.ndarray,
        rows: np.ndarray,
        vote: VoteOptions | None = None,
        quiet: bool = False,
        statistics: np.ndarray | None = None,
    ) -> Answers:
        gaussians, found = self.calibration.gaussians, np.zeros(len(images), np.float32)

        def measure(batch_rows: np.ndarray, head_input: np.ndarray) -> None:
            if statistics is None:
                pixels = pixel_statistics(images, batch_rows, self.preprocessing)
            else:
                pixels = statistics[batch_rows]
            with np.errstate(invalid="ignore"):  # an overflow is dealt with after the pass
                described = novelty.descriptors(_pooled(head_input), pixels, images.shape[-1])
                found[batch_rows] = self._novelty(described)

        totals = self.vote_totals(images, rows, vote, quiet, measure if gaussians else None)
        return Answers(totals, found[rows])

    def vote_totals(
        self,
        images: np.ndarray,
        rows: np.ndarray,
        vote: VoteOptions | None = None,
        quiet: bool = False,
        on_head_input: OnKept | None = None,
    ) -> VoteTotals:
        def fields(evaluator: Evaluator) -> list[np.ndarray]:
            evaluator.calibration, voting = self.calibration, self.voting(vote)
            with progress_bar(len(rows), "scoring", hidden=quiet) as bar:
                return [evaluator.vote_totals(rows, voting, bar.update, on_head_input).fields]

        keep = (self.head_input,)
        size = self._runner.batch_for(len(rows), self.batch_size, keep)
        totals = VoteTotals(self._runner.run(images, size, keep, fields)[0], self.multilabel)
        require_finite(self, totals.probabilities)
        return totals

    def scores(self, split: DataSplit) -> Scores:
        def of_chunk(chunk: np.ndarray) -> Scores:
            probabilities = decide.probabilities(self.vote_totals(split.images, split.rows[chunk]))
            return Scores.of(probabilities, split.labels[chunk], decide(probabilities))

        decide = decision_for([self])
        return Scores.joined([*map(of_chunk, image_chunks(len(split), len(self.classes)))])

    def validation_scores(self, split: DataSplit) -> Scores:
        """As `scores`, but with no pass over the images if the calibration has kept them all."""
        held_out = self.calibration.held_out
        if not (held_out and np.array_equal(held_out.digests[: len(split)], split.digests)):
            return self.scores(split)
        probabilities = held_out.probabilities[: len(split)]
        return Scores.of(probabilities, split.labels, decision_for([self])(probabilities))

    def outputs(self, images: np.ndarray, rows: np.ndarray) -> Outputs:
        def pooled(evaluator: Evaluator) -> list[np.ndarray]:
            logits, features, heads = [], [], len(evaluator.plan.logits)
            for batch in evaluator.outputs(rows, self._plain_view.views):
                logits.append(np.concatenate(batch[:heads]).reshape(heads, -1, len(self.classes)))
                features.append(_pooled(batch[-1][0]))
            return [np.concatenate(logits, axis=1), np.concatenate(features)]

        outputs = Outputs(*self._runner.run(images, self.batch_size, self._kept_for_a_run, pooled))
        require_finite(self, outputs.logits)
        return outputs

    @property
    def _kept_for_a_run(self) -> tuple[str, ...]:
        """The layers to keep, so that one plan serves both calibration and the report's maps."""
        cut = (name for name in self.activation_map.layers if name != self.head_input)
        return (*cut, self.head_input)

    def heat_maps(self, images: np.ndarray, labels: Sequence[int]) -> list[np.ndarray]:
        """For stored images, where the evidence for those classes lies: D x H x W from 0 to 1."""
        outputs = self._maps_at_cut(images)
        if DATA in self.activation_map.inputs:
            outputs[DATA] = np.stack([*map(self.normalised, images)])
        with turns.take(self._runner):
            return [
                self.activation_map.heat({name: y[at] for name, y in outputs.items()}, label)
                for at, label in enumerate(labels)
            ]

    def _maps_at_cut(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """The feature maps for heat maps. They are cached if the features are, to spare a pass."""
        kept, shapes = self._kept_for_a_run, self.network.shapes
        compute = functools.cache(lambda: self.activations(images, kept)[-len(kept) :])
        if not self.trunk_digest:
            return dict(zip(kept, compute(), strict=True))

        def cached(layer: int, image: int) -> np.ndarray:
            digest = hashlib.sha256(f"{self.trunk_digest} {kept[layer]}".encode())
            digest.update(images[image].tobytes())
            content = cached_bytes(
                "maps", digest.hexdigest(), lambda: np.float32(compute()[layer][image]).tobytes()
            )
            return np.frombuffer(content, np.float32).reshape(shapes[kept[layer]])

        return {
            name: np.stack([cached(layer, image) for image in range(len(images))])
            for layer, name in enumerate(kept)
        }

    def activations(self, images: np.ndarray, layers: Sequence[str]) -> Sequence[np.ndarray]:
        """Each head's logits, then those layers' outputs, for stored images: N x D x H x W x C."""

        def joined(evaluator: Evaluator) -> list[np.ndarray]:
            batches = evaluator.outputs(np.arange(len(images)), self._plain_view.views)
            return [np.concatenate(parts, axis=1)[0] for parts in zip(*batches, strict=True)]

        keep, size = tuple(layers), self.batch_size
        if (size, keep) not in self._runner.evaluators:  # spare images cost less than another plan
            size = self._runner.batch_for(len(images), size, keep)
        return self._runner.run(images, size, keep, joined)

    def features(self, images: np.ndarray) -> np.ndarray:
        """The head's input, images x features, with a feature map flattened channels first."""
        maps = self.activations(images, [self.head_input])[-1]
        return np.moveaxis(maps, -1, 1).reshape(len(images), -1).astype(np.float32)


def _pooled(maps: np.ndarray) -> np.ndarray:
    """Images x channels: the mean over the positions."""
    by_position = maps.reshape(len(maps), -1, maps.shape[-1])
    return by_position.sum(1) / by_position.shape[1]


def from_checkpoints(models: Sequence[Predictor], purpose: str) -> list[Model]:
    """The same models, for a purpose that needs their layers or their history."""
    for model in models:
        if not isinstance(model, Model):
            raise InputError(f"{purpose} needs a run or a checkpoint, and {model.path} is neither")
    return [model for model in models if isinstance(model, Model)]
