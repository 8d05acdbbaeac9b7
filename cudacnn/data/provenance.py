"""Tells which of a set's images an earlier run has seen, even as copies or from another folder."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.digests import are_among
from cudacnn.data.inventory import BeforeSlowWork, Inventory, read_inventory
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TEST, TRAIN, VALIDATION
from cudacnn.data.sources import Source
from cudacnn.data.splits import groups
from cudacnn.data.splits.assign import restored_splits
from cudacnn.data.splits.near_copies import find_near_copies
from cudacnn.data.splits.run_images import UNUSED, RunImages
from cudacnn.errors import InputError


class Provenance(Struct, frozen=True):
    """All that a checkpoint records of the data that it was trained on."""

    options: DataOptions
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    fingerprint: dict[str, str]
    images: RunImages

    @staticmethod
    def of(options: DataOptions, data: Dataset) -> "Provenance":
        """The provenance that a checkpoint would have if it were trained on `data`."""
        images = RunImages.from_tensors(data.record)
        return Provenance(options, data.preprocessing, data.classes, data.fingerprint, images)

    def read(
        self, options: DataOptions, before_slow_work: BeforeSlowWork = lambda source: None
    ) -> Inventory:
        """The run's data as the run read it, even if it began under other rules for layouts."""
        layout = self.preprocessing.layout
        if not self.images.has_old_rules:
            return read_inventory(options, layout, before_slow_work)
        try:
            data = read_inventory(options, layout, before_slow_work, self.classes)
        except InputError:
            if recorded := self._recorded(options, self.images):
                return recorded
            raise
        if data.source.arrays is not None or self._is_unchanged(data):
            return data
        return self._recorded(options, self.images_among(data)) or data

    def _is_unchanged(self, data: Inventory) -> bool:
        """Whether `data` gives the run's splits again. Its own test split may have grown."""
        digests, layout = data.stored.digests, self.preprocessing.layout
        splits = restored_splits(data.stored.samples, digests, self.images_among(data))
        with suppress(InputError):  # from a held-out class that the training split lacks
            for split in TRAIN, VALIDATION:
                rows = np.flatnonzero(splits == split)
                found = data.split(rows, split == TRAIN).fingerprint(layout) if len(rows) else None
                if found != self.fingerprint.get(SPLITS[split]):
                    return False
            has_test = are_among(self.images.test, digests[splits == TEST]).all()
            return bool(has_test) and data.classes == self.classes
        return False

    def _recorded(self, options: DataOptions, images: RunImages) -> Inventory | None:
        """The run's photos as its own record lists them, or None if they cannot be confirmed."""
        from cudacnn.data.recorded import recorded_photos  # it is seldom needed

        layout, stored = self.preprocessing.layout, None
        with suppress(InputError, OSError):
            stored = recorded_photos(options, layout, self.classes, self.fingerprint, images)
        if stored is None:
            return None
        source = Source(Path(options.paths[0]), stored.samples)
        return Inventory(source, stored, self.classes, options)

    def images_among(self, data: Inventory) -> RunImages:
        """`images`, with its validation split worked out from `data` if the record lacks it."""
        digests = data.stored.digests

        def is_validation(rows: np.ndarray) -> bool:
            labels = data.labels_among(self.classes)[rows]
            split = DataSplit(data.stored.images, rows, labels, digests=digests[rows])
            layout = self.preprocessing.layout
            return split.fingerprint(layout) == self.fingerprint.get("validation")

        return self.images.with_validation(digests, data.stored.samples.splits, is_validation)

    def uses(self, data: Inventory) -> np.ndarray:
        """What the run did with each image, or with a copy of it: a split, or UNUSED."""
        uses = self.images_among(data).uses(data.identities)
        originals_are_here = are_among(self.images.seen, data.stored.digests).all()
        may_search = data.options.near_copies and self.options.path
        if may_search and (uses == UNUSED).any() and not originals_are_here:
            uses = np.minimum(uses, self._uses_of_originals(data))
        return uses

    def _uses_of_originals(self, data: Inventory) -> np.ndarray:
        """Finds `uses` by searching the run's own images for near-copies, if they remain.

        Hashes miss a turned or cropped copy, and a record may have no hashes at all.
        """
        uses = np.full(len(data.labels), UNUSED)
        try:
            own = self.read(self.options)
        except InputError:
            return uses
        if own.stored.samples.published:
            return uses
        own_uses = self.images_among(own).uses(own.identities)
        if own.options.multilabel or data.options.multilabel:
            labels, own_labels = np.zeros(len(uses), int), np.zeros(len(own_uses), int)
        else:
            labels, own_labels = data.labels, own.labels_among(data.classes)
        seen = np.flatnonzero((own_uses < TEST) & np.isin(own_labels, labels))
        every = np.arange(len(uses))
        thumbnails = data.thumbnails_before(every, lambda rows: own.thumbnails(seen[rows]))
        copies = find_near_copies(thumbnails, np.concatenate([labels, own_labels[seen]]))
        return groups.lowest(copies, np.concatenate([uses, own_uses[seen]]))[: len(uses)]
