"""One checkpoint's network on a device."""

import contextlib
import functools
import hashlib
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cudacnn.config import VoteOptions
from cudacnn.data import DataSplit
from cudacnn.errors import Failure, InputError
from cudacnn.inference import novelty
from cudacnn.inference.activation_maps import ActivationMap
from cudacnn.inference.evaluator import Evaluator, OnKept, even_batch
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.pixel_statistics import pixel_statistics
from cudacnn.inference.predictor import Answers, Predictor
from cudacnn.inference.thresholds import decision_for
from cudacnn.inference.voting import VoteTotals, VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.cache import cached_bytes
from cudacnn.layers import DATA
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.plan import State
from cudacnn.pipeline.image_store import Streamed
from cudacnn.pipeline.network import build_network
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.calibration import Calibration
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint, read_record
from cudacnn.runs.folders import find_model
from cudacnn.system.console import progress_bar
from cudacnn.system.devices import in_fp32, open_device

if TYPE_CHECKING:
    from cudacnn.data import Provenance

LARGEST_BATCH = 512  # by default; more gains little, and the training batch may not fit here
SMALL_GPU_BATCH = 16  # for a few images, where latency matters
FEW_ON_CPU = 8  # fewer images go one at a time, since a new plan costs more than a batch saves
SPARE_SHARE = 0.25  # of a batch may be empty, if that spares a new plan
MEMORY_SHARE = 0.5  # of what is free; on the CPU, decoding needs the rest


class Outputs(NamedTuple):
    """What a network computes from the plain view of some images, before any calibration."""

    logits: np.ndarray  # images x classes, or heads x images x classes
    features: np.ndarray  # images x channels: the head's input, averaged over any positions


class _Turns:
    """Threads take turns on the device, though they decode their images in parallel.

    A plan has one set of buffers, and models share the device's compiler and allocator.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: Model | None = None

    @contextlib.contextmanager
    def take(self, model: "Model") -> Iterator[None]:
        with self._lock:
            self._model = model
            try:
                yield
            finally:
                self._model = None

    def after_fork(self) -> None:
        """The thread whose turn it was is not in the child, and may have left work half done."""
        if self._model:
            self._model.use(self._model.backend)
        self._lock, self._model = threading.Lock(), None


_turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.after_fork)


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
        self.use(backend, state)

    def use(self, backend: Backend, state: State | None = None) -> None:
        """The weights go to the device when they are first needed, which a report may never do."""
        self.backend, self._state = backend, state
        self._evaluators: dict[tuple[int, tuple[str, ...]], Evaluator] = {}
        self._activation_map: ActivationMap | None = None

    @staticmethod
    def open(model: str | Path | None, device: str) -> "Model":
        """The header says enough to start the device, while a thread reads the weights."""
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
    def calibration(self) -> Calibration:
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self._calibration, self._novelty = calibration, novelty.Novelty(calibration.gaussians)

    @property
    def activation_map(self) -> ActivationMap:
        if not self._activation_map:
            self._activation_map = ActivationMap(self.network, self.checkpoint.arrays, self.backend)
        return self._activation_map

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
        batch: int | None = None,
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

        totals = self.vote_totals(images, rows, vote, batch, quiet, measure if gaussians else None)
        return Answers(totals, found[rows])

    def vote_totals(
        self,
        images: np.ndarray,
        rows: np.ndarray,
        vote: VoteOptions | None = None,
        batch: int | None = None,
        quiet: bool = False,
        on_head_input: OnKept | None = None,
    ) -> VoteTotals:
        with _turns.take(self), progress_bar(len(rows), "scoring", hidden=quiet) as bar:
            size = self._batch_for(len(rows), batch or self.batch_size, (self.head_input,))
            evaluator = self._evaluator(images, size, (self.head_input,))
            totals = evaluator.vote_totals(rows, self.voting(vote), bar.update, on_head_input)
        if self._fall_back_to_fp32(evaluator, [totals.probabilities]):
            return self.vote_totals(images, rows, vote, batch, quiet, on_head_input)
        self._require_finite(totals.probabilities)
        return totals

    def scores(self, split: DataSplit) -> Scores:
        def of_chunk(chunk: np.ndarray) -> Scores:
            probabilities = self.vote_totals(split.images, split.rows[chunk]).scores()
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
        logits, features = [], []
        with _turns.take(self):
            evaluator = self._evaluator(images, self.batch_size, self._kept_for_a_run)
            heads = len(evaluator.plan.logits)
            for batch in evaluator.outputs(rows, self.voting(None).views):
                logits.append(np.concatenate(batch[:heads]).reshape(heads, -1, len(self.classes)))
                features.append(_pooled(batch[-1][0]))
        outputs = Outputs(np.concatenate(logits, axis=1), np.concatenate(features))
        if self._fall_back_to_fp32(evaluator, outputs):
            return self.outputs(images, rows)
        self._require_finite(outputs.logits)
        return outputs

    @property
    def _kept_for_a_run(self) -> tuple[str, ...]:
        """One plan serves a run's calibration, on every split, and then its report's heat maps."""
        cut = (name for name in self.activation_map.layers if name != self.head_input)
        return (*cut, self.head_input)

    def heat_maps(self, images: np.ndarray, labels: Sequence[int]) -> list[np.ndarray]:
        """For stored images, where the evidence for those classes lies: D x H x W from 0 to 1."""
        outputs = self._maps_at_cut(images)
        if DATA in self.activation_map.inputs:
            outputs[DATA] = np.stack([*map(self.normalised, images)])
        with _turns.take(self):
            return [
                self.activation_map.heat({name: y[at] for name, y in outputs.items()}, label)
                for at, label in enumerate(labels)
            ]

    def _maps_at_cut(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """A run that found its features in the cache would load the network only for these."""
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

    def _require_finite(self, outputs: np.ndarray) -> None:
        if not np.isfinite(outputs).all():
            raise Failure(f"{self.path} gives outputs that are not finite")

    def activations(self, images: np.ndarray, layers: Sequence[str]) -> list[np.ndarray]:
        """Each head's logits, then those layers' outputs, for stored images: N x D x H x W x C."""
        with _turns.take(self):
            size = self._batch_for(len(images), self.batch_size, tuple(layers))
            if (self.batch_size, tuple(layers)) in self._evaluators:
                size = self.batch_size  # a few spare images cost less than another plan
            evaluator = self._evaluator(images, size, tuple(layers))
            batches = list(evaluator.outputs(np.arange(len(images)), self.voting(None).views))
        outputs = [np.concatenate(parts, axis=1)[0] for parts in zip(*batches, strict=True)]
        return (
            self.activations(images, layers)
            if self._fall_back_to_fp32(evaluator, outputs)
            else outputs
        )

    def _fall_back_to_fp32(self, evaluator: Evaluator, outputs: Sequence[np.ndarray]) -> bool:
        """If these outputs overflowed fp16, moves the model to fp32, where they can be repeated.

        A model that was trained in another precision may have activations past fp16's range.
        """
        if evaluator.backend.precision != "fp16" or all(np.isfinite(a).all() for a in outputs):
            return False
        with _turns.take(self):
            self.use(in_fp32(evaluator.backend))
        return True

    def features(self, images: np.ndarray) -> np.ndarray:
        """The head's input, images x features, with a feature map flattened channels first."""
        maps = self.activations(images, [self.head_input])[-1]
        return np.moveaxis(maps, -1, 1).reshape(len(images), -1).astype(np.float32)

    def _evaluator(self, images: np.ndarray, size: int, keep: tuple[str, ...]) -> Evaluator:
        if (size, keep) not in self._evaluators:
            # Each purpose keeps a plan for a few images and one for many. --explain has two.
            small = 1 if self.backend.is_cpu else SMALL_GPU_BATCH
            for other, kept in list(self._evaluators):
                if kept == keep and small not in (size, other):
                    del self._evaluators[other, kept]
            self._evaluators[size, keep] = self._evaluator_that_fits(images, size, keep)
        evaluator = self._evaluators[size, keep]
        evaluator.store.images, evaluator.temperature = images, self.calibration.temperature
        return evaluator

    def _batch_for(self, count: int, most: int, keep: tuple[str, ...]) -> int:
        """Each batch size may need other kernels on a GPU, so it gets only two sizes."""
        if not self.backend.is_cpu:
            return min(SMALL_GPU_BATCH, most) if count <= 2 * SMALL_GPU_BATCH else most
        wanted = even_batch(count, most)
        for size, kept in self._evaluators:
            if kept == keep and (1 - SPARE_SHARE) * size <= wanted <= size <= most:
                return size
        return 1 if count < FEW_ON_CPU else wanted

    def _evaluator_that_fits(
        self, images: np.ndarray, batch: int, keep: tuple[str, ...]
    ) -> Evaluator:
        """Results do not depend on the batch size, so it may shrink to fit the memory."""
        backend, state = self.backend, self._state or State(self.network, self.backend.precision)
        room = MEMORY_SHARE * backend.free_bytes()

        def upload() -> None:
            if not self._state:
                state.upload(backend, self.checkpoint.arrays)
                self._state = state

        with ThreadPoolExecutor(1) as thread:
            uploading = thread.submit(upload)  # mostly copying, which frees the GIL for planning
            while True:
                store = Streamed(images, batch)
                evaluator = Evaluator(
                    state, self.transform, store, batch, keep, multilabel=self.multilabel
                )
                if batch == 1 or backend.footprint(evaluator.programs) <= room:
                    break
                batch //= 2
            prepare, forward = backend.load(evaluator.programs, meanwhile=uploading.result)
        prepare()  # once, since the weights never change
        evaluator.bind(backend, [lambda: None, forward])
        return evaluator


def _pooled(maps: np.ndarray) -> np.ndarray:
    by_position = maps.reshape(len(maps), -1, maps.shape[-1])
    return by_position.sum(1) / by_position.shape[1]


def from_checkpoints(models: Sequence[Predictor], purpose: str) -> list[Model]:
    """The same models, for a purpose that needs their layers or their history."""
    for model in models:
        if not isinstance(model, Model):
            raise InputError(f"{purpose} needs a run or a checkpoint, and {model.path} is neither")
    return [model for model in models if isinstance(model, Model)]
