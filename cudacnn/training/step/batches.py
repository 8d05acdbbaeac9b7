"""The records of each step: the batch's samples, their augmentation and their loss weights.

All of it follows from (seed, epoch, position in the epoch), so it is the same on any device, for
any number of ranks, and after a resume.
"""

import functools
import math

import numpy as np

from cudacnn.config import Config
from cudacnn.config.document import suggestion
from cudacnn.data import Dataset
from cudacnn.data.classes import rarest_labels
from cudacnn.kernels import random, records
from cudacnn.pipeline.augmentation import Rng, draw_views, mix_in, mixed_fractions
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.training.step.lr_schedule import LrSchedule

ORDER, KEYS, FLIPS = range(3)  # independent streams of random numbers


class Batches:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        transform: InputTransform,
        lr_schedule: LrSchedule,
        rank: int,
        ranks: int,
    ) -> None:
        self.options, self.split, self.transform = config.train, dataset.train, transform
        self.lr_schedule, self.rank, self.ranks = lr_schedule, rank, ranks
        self.passes = config.train.accumulate  # per step
        self.size = math.ceil(lr_schedule.batch / (self.passes * ranks))  # of one pass on one rank
        self.labels, self.target_table = _targets(dataset)
        self.weights = sample_weights(config, dataset)
        self._epoch = functools.lru_cache(1)(self._draw_epoch)

    def draw(
        self, epoch: int, steps: range, buffer: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """STEP, TARGET, view and RATE records, a row for each of this rank's passes.

        The steps lie in one phase. A `buffer` from `empty_views` is reused for the view records,
        which saves faulting in megabytes of new pages for each chunk.
        """
        numbers = np.repeat(steps, self.passes)
        first, end = self.lr_schedule.bounds[numbers], self.lr_schedule.bounds[numbers + 1]
        turn = np.tile(np.arange(self.passes), len(steps))
        piece, pieces = turn * self.ranks + self.rank, self.passes * self.ranks
        edges = np.ceil((end - first) * np.stack([piece, piece + 1]) / pieces)
        start, stop = first + edges.astype(int)
        positions = start[:, None] + np.arange(self.size)
        mean = (1 / (end - first)).repeat(self.size).reshape(positions.shape)
        for row in np.flatnonzero(stop - start < self.size):
            # A short batch is filled up with copies of its first image, which have no weight.
            filler = row, slice(stop[row] - start[row], None)
            positions[filler], mean[filler] = min(start[row], end[row] - 1), 0

        taken = epoch * self.lr_schedule.steps + numbers
        size = self.lr_schedule.input_size(taken[0])
        views = self.empty_views(positions.size) if buffer is None else buffer[: positions.size]
        samples = self._draw_views(epoch, positions.ravel(), views)
        self.transform.shrink(views, size)
        targets = np.zeros(positions.size, records.TARGET)
        targets["key"] = views["key"][:, 0]
        labels, weights = targets["labels"].T, targets["weights"].T
        if self.transform.augment.mixes:
            mixed = mixed_fractions(views[:, 1], self.transform.shrunk_grid(size))
            for side, share in enumerate([1 - mixed, mixed]):
                labels[side] = self.labels.take(samples[side])
                weights[side] = self.weights.take(samples[side]) * share * mean.ravel()
        else:
            labels[0] = labels[1] = self.labels.take(samples[0])
            weights[0] = self.weights.take(samples[0]) * mean.ravel()

        headers = np.zeros((len(numbers), 1), records.STEP)
        headers["live"][:, 0], headers["batch"][:, 0] = stop - start, numbers
        headers["keep"][:, 0] = turn > 0
        headers["average"][:, 0] = self.lr_schedule.ema_decays(taken)
        rates = self.lr_schedule.rates(taken)
        return headers, targets.reshape(mean.shape), views.reshape(*mean.shape, -1), rates

    def views_of(self, epoch: int, samples: np.ndarray) -> np.ndarray:
        """Those samples' views in that epoch. One that balanced sampling skips is replaced."""
        order, positions = self._epoch(epoch)[0], np.arange(len(self.split))
        positions[order] = np.arange(len(order))
        views = self.empty_views(len(samples))
        self._draw_views(epoch, positions[samples], views)
        return views

    def empty_views(self, images: int) -> np.ndarray:
        """Each image has one view record, and a second for any image that is mixed into it."""
        columns = 2 if self.transform.augment.mixes else 1
        return np.empty((images, columns), self.transform.view_type)

    def _draw_views(self, epoch: int, positions: np.ndarray, views: np.ndarray) -> list[np.ndarray]:
        """Fills in the full-size views at those positions. Returns each column's samples."""
        samples, mix_draws = self._epoch(epoch)
        first = samples.take(positions)
        self._draw_column(epoch, positions, first, views[:, 0])
        if not self.transform.augment.mixes:
            return [first]
        partners = (positions + 1) % len(samples)
        second = samples[partners]
        self._draw_column(epoch, partners, second, views[:, 1])
        mix_in(self.transform, views["key"][:, 0], views[:, 1], mix_draws[positions])
        return [first, second]

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The sample at each position, and its draws for mixup and CutMix."""
        options, labels, augment = self.options, self.split.labels, self.transform.augment
        shuffle = 0 if options.optimizer == "sdca" else epoch  # its batches are fixed
        keys = random.derive(options.seed, ORDER, shuffle, np.arange(len(labels), dtype=np.uint32))
        samples = _argsort(keys)
        if options.sampling == "balanced":
            samples = _balanced(samples, rarest_labels(labels))[_argsort(random.derive(keys, 0))]
        if not augment.mixes:
            return samples, np.zeros(0)
        alphas = [augment.mixup or 1, augment.cutmix or 1]
        rng = np.random.default_rng([options.seed, epoch])
        return samples, rng.beta(alphas, alphas, (len(labels), 2))

    def _draw_column(
        self, epoch: int, positions: np.ndarray, samples: np.ndarray, views: np.ndarray
    ) -> None:
        seed, flips = self.options.seed, None
        if self.transform.augment.flip == "alternating":
            flips_first = Rng(random.derive(seed, FLIPS, samples)).unit("flip", 3) < 0.5
            flips = ~flips_first if epoch % 2 else flips_first
        draw_views(self.transform, random.derive(seed, KEYS, epoch, positions), flips, views)
        views["image"] = self.split.rows.take(samples)


def _targets(dataset: Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's label for `ops.Loss`, and the table of any dense targets that they index."""
    labels = dataset.train.labels
    if dataset.soft_targets is not None:
        return np.arange(len(labels)), dataset.soft_targets
    if labels.ndim == 1:
        return labels, None
    table, rows = np.unique(labels, axis=0, return_inverse=True)
    return rows.ravel(), table.astype(np.float32)


def _argsort(keys: np.ndarray) -> np.ndarray:
    """Sorts 32-bit keys with their indices attached, which is far quicker than `np.argsort`."""
    pairs = keys.astype(np.uint64)
    pairs <<= 32
    pairs |= np.arange(len(keys), dtype=np.uint64)
    pairs.sort()
    pairs &= 0xFFFFFFFF
    return pairs.view(np.int64)


def _balanced(shuffled: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Draws as many samples, round-robin over the classes. Rare classes repeat."""
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rounds, classes = divmod(np.arange(len(labels)), len(counts))
    return by_class[starts[classes] + rounds % counts[classes]]


def sample_weights(config: Config, dataset: Dataset) -> np.ndarray:
    """Each training image's weight in the loss. Their mean is 1, which keeps the effective rate."""
    split, wanted = dataset.train, config.train.class_weights
    # Of several labels, the rarest gives the weight. The last entry is for an image with none.
    labels, by_class = rarest_labels(split.labels), np.ones(len(dataset.classes) + 1)
    if wanted == "balanced":
        by_class = 1 / np.bincount(labels, minlength=len(by_class)).clip(1)
    elif isinstance(wanted, dict):
        for name, weight in wanted.items():
            if name not in dataset.classes:
                problem = f"no class is called `{name}`{suggestion(name, dataset.classes)}"
                raise config.error(f"train.class_weights.{name}", problem)
            by_class[dataset.classes.index(name)] = weight
    weights = by_class[labels] * (1 if split.weights is None else split.weights)
    if not weights.any():
        raise config.error("train.class_weights", "every training image has the weight 0")
    return weights / weights.mean()


def effective_weights(config: Config, dataset: Dataset) -> np.ndarray:
    """How much each training image counts, by its weight and by how often it is drawn."""
    weights = sample_weights(config, dataset)
    if config.train.sampling != "balanced":
        return weights
    labels = rarest_labels(dataset.train.labels)
    return weights / np.bincount(labels)[labels]
