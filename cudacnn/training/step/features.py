"""Computes a frozen trunk's output once for each view of each image, and keeps it on disk.

An entry's rows are keyed by the image's pixels and the view. So a resumed run, the folds of a
cross-validation and a run with other rates or a few more photos all share it.
"""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.data.cache import cached
from cudacnn.data.dataset import read_rows
from cudacnn.data.digests import digest_each
from cudacnn.inference.evaluator import EvaluationPlan, one_ahead
from cudacnn.inference.voting import VotingViews
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.cache import cache_root
from cudacnn.layers.plan import State, Trunk
from cudacnn.pipeline.image_store import PIECE_BYTES, ImageStore, Streamed
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.tensor_files import tensor_digests
from cudacnn.system.console import counted, duration, progress_bar

KIND, KEYS, VALUES = "features", "keys.npy", "values.f32"
# In fp32 the device is a CPU or a slow GPU, which gains nothing from more images at once. It would
# only waste more on filling up the last batch.
FP32_BATCH = 10


class Entry(NamedTuple):
    keys: np.ndarray
    values: np.ndarray  # memory-mapped, so a large entry takes no memory


class FeatureRows:
    """Numbers a run's rows of features: `views` of each training image, then validation images."""

    def __init__(
        self, dataset: Dataset, transform: InputTransform, views: np.ndarray, validates: bool
    ) -> None:
        self._parts: list[tuple[DataSplit, np.ndarray]] = [(dataset.train, views)]
        self.count = training = len(dataset.train) * len(views)
        if validates and dataset.validation:
            self._parts.append((dataset.validation, VotingViews.of(transform, None).views))
            self.count += len(dataset.validation)
        self.validation = np.arange(training, self.count)
        self._positions = np.zeros(len(dataset.train.images), int)
        self._positions[dataset.train.rows] = np.arange(len(dataset.train))

    def of_training(self, drawn: np.ndarray) -> np.ndarray:
        """The rows for VIEW records of training images."""
        warps = self._parts[0][1]["warp"]
        matches = (drawn["warp"][..., None, :, :] == warps).all((-2, -1))
        assert matches.any(-1).all(), "an augmentation was drawn that `few_views` does not list"
        return self._positions[drawn["image"]] * len(warps) + matches.argmax(-1)

    def by_split(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each split's stored images, and the VIEW records of its part of sorted rows."""
        first = 0
        for split, views in self._parts:
            end = first + len(split) * len(views)
            samples, which = divmod(rows[(rows >= first) & (rows < end)] - first, len(views))
            records, first = views[which], end
            records["image"] = split.rows[samples]
            yield split.images, records

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """Each row's key in the cache: a digest of its image's pixels and its view."""
        keys = []
        for split, views in self._parts:
            images = np.concatenate([*map(digest_each, _pieces(split.images, split.rows))])
            warps = digest_each(views["warp"] + 0)  # -0.0 + 0 is 0.0
            keys.append(np.bitwise_xor.outer(images, warps).ravel())
        return np.concatenate(keys)


class FeatureCache:
    """One trunk's features. With a `parent`, a shorter trunk, they follow from its features."""

    def __init__(
        self,
        config: Config,
        state: State,
        transform: InputTransform,
        trunk: Trunk,
        rows: FeatureRows,
        parent: "FeatureCache | None",
        batch: int,
    ) -> None:
        self.trunk, self.rows, self._parent = trunk, rows, parent
        self._batch = batch = min(batch, FP32_BATCH) if state.precision == "fp32" else batch
        self._config, self._state, self._transform = config, state, transform
        # Stands for the features in a plan, until `open` has computed them.
        self.placeholder = np.broadcast_to(np.float32(0), (rows.count, trunk.width))
        stored = parent.placeholder if parent else next(rows.by_split(np.zeros(0, int)))[0]
        self._store: ImageStore = Streamed(stored, batch)
        self.computed = 0  # the rows that this run did not find in the cache
        self.digest = ""  # of all that the features depend on, once it is open
        self._opened: tuple[np.ndarray, np.ndarray] | None = None

    @functools.cached_property
    def plan(self) -> EvaluationPlan:
        cached = self._parent.trunk if self._parent else None
        return EvaluationPlan(
            self._state, self._transform, self._store, self._batch, cached=cached, trunk=self.trunk
        )

    def open(
        self, backend: Backend, weights: Mapping[str, np.ndarray], quiet: bool, upload: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features, and where each of `rows` is among them.

        The device must hold the trunk's `weights`, unless `upload` is to put them there if needed.
        """
        if self._opened:
            return self._opened
        if self._parent:
            self._store.attach(*self._parent.open(backend, weights, quiet, upload))
            upload = upload and not self._parent.computed
        keys, self.digest = self.rows.keys, self._entry_name(backend, weights)

        def meanwhile() -> None:
            if upload:
                self._state.upload(backend, weights)

        def build(folder: Path, old: Entry | None) -> None:
            kept = _rows_to_keep(old.keys, keys) if old else np.zeros(0, int)
            known = old.keys[kept] if old else keys[:0]
            firsts = np.sort(np.unique(keys, return_index=True)[1])
            missing = firsts[~np.isin(keys[firsts], known)]
            with (folder / VALUES).open("wb") as file:
                for piece in _pieces(old.values, kept) if old else ():
                    file.write(piece.data)
                with progress_bar(len(missing), "frozen layers", hidden=quiet) as bar:
                    for batch in self._compute(backend, missing, meanwhile):
                        file.write(batch.data)
                        bar.update(len(batch))
            np.save(folder / KEYS, np.concatenate([known, keys[missing]]))
            self.computed = len(missing)

        def is_complete(entry: Entry) -> bool:
            return bool(np.isin(keys, entry.keys).all())

        entry = cached(KIND, self.digest, self._read, is_complete, build)
        order = np.argsort(entry.keys)
        self._opened = entry.values, order[np.searchsorted(entry.keys, keys, sorter=order)]
        return self._opened

    def _entry_name(self, backend: Backend, weights: Mapping[str, np.ndarray]) -> str:
        """A digest of all that affects the features' bits, so that a cold cache changes no run."""
        config, network, parent = self._config, self._state.network, self._parent
        own = self.trunk.layers - (parent.trunk.layers if parent else set())
        facts = [
            parent.digest if parent else [config.data.path, config.data.dataset],
            [layer.resolved() for layer in network.layers if layer.name in own],
            self.trunk.outputs,
            self._transform.preprocessing.to_json(),
            [network.shape, config.augment.fill],
            [type(backend).__name__, backend.precision, config.train.hopper, self._batch],
        ]
        names = (name for name in self.trunk.parameters if network.parameters[name].layer in own)
        arrays = [weights.get(f"{name}:unaveraged", weights[name]) for name in names]
        return hashlib.sha256(json.dumps(facts).encode() + tensor_digests(arrays)).hexdigest()[:24]

    def _read(self, folder: Path) -> Entry:
        keys = np.load(folder / KEYS)
        shape = len(keys), self.trunk.width
        return Entry(keys, np.memmap(folder / VALUES, np.float32, "r", shape=shape))

    def _compute(
        self, backend: Backend, rows: np.ndarray, meanwhile: Callable[[], None]
    ) -> Iterator[np.ndarray]:
        """Yields those rows' features, a batch at a time."""
        plan, store = self.plan, self._store
        prepare, forward = backend.load(plan.programs, meanwhile)
        prepare()

        def queue_batches(views: np.ndarray) -> Iterator[list[Callable[[], np.ndarray]]]:
            for number, start in enumerate(range(0, len(views), plan.batch)):
                chosen = views[start : start + plan.batch]
                batch = np.resize(chosen, plan.batch)
                batch["image"] = store.place(backend, batch["image"], number % 2)
                backend.write(plan.views, batch[:, None])
                forward()
                yield [backend.read(t, slice(len(chosen))) for t in plan.features]

        done = 0
        for images, views in self.rows.by_split(rows):
            if self._parent:
                views["image"], done = rows[done : done + len(views)], done + len(views)
            else:
                store.attach(images)
            for reads in one_ahead(queue_batches(views)):
                yield np.hstack([_flattened(read()) for read in reads], dtype=np.float32)


def describe_pass(computed: int, seconds: float) -> str:
    work = f"computed once, for {counted(computed, 'view')}, in {duration(seconds)}"
    return f"frozen layers: {work if computed else 'their outputs are cached'}"


def room_on_disk() -> int:
    """Bytes that features may take: half of what is free, were the cached ones removed."""
    folder = cache_root() / KIND
    used = sum(file.stat().st_size for file in folder.glob(f"*/*/{VALUES}") if file.exists())
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return (shutil.disk_usage(existing).free + used) // 2


def _rows_to_keep(old: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The old rows that this run wants, and the others too unless they would outnumber its own."""
    is_wanted = np.isin(old, wanted)
    return np.flatnonzero(is_wanted | ((~is_wanted).sum() <= len(wanted)))


def _pieces(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    length = max(PIECE_BYTES // array[0].nbytes, 1)
    return (read_rows(array, rows[start : start + length]) for start in range(0, len(rows), length))


def _flattened(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(len(batch), -1)
