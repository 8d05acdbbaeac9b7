"""Tells which of a set's images an earlier run has seen, even as copies or from another folder."""

from dataclasses import dataclass

import numpy as np

from cudacnn.data.dataset import DataSplit, Preprocessing
from cudacnn.data.digests import are_among
from cudacnn.data.inventory import Inventory, read_inventory
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TEST
from cudacnn.data.splits import groups
from cudacnn.data.splits.near_copies import find_near_copies
from cudacnn.data.splits.run_images import UNUSED, RunImages
from cudacnn.data.splits.thumbnails import SIDE
from cudacnn.errors import InputError


@dataclass(frozen=True)
class Provenance:
    """All that a checkpoint records of the data that it was trained on."""

    options: DataOptions
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    fingerprint: dict[str, str]
    images: RunImages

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
        """Searches the run's own images, if they remain.

        Hashes miss a turned or cropped copy, and a record may have no hashes at all.
        """
        uses = np.full(len(data.labels), UNUSED)
        try:
            own = read_inventory(self.options, self.preprocessing.layout)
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

        def thumbnails(rows: np.ndarray) -> np.ndarray:
            """Of `data`, and then of `seen`."""
            pixels, new = np.empty((len(rows), SIDE, SIDE), np.uint8), rows < len(uses)
            pixels[new] = data.thumbnails(rows[new])
            pixels[~new] = own.thumbnails(seen[rows[~new] - len(uses)])
            return pixels

        copies = find_near_copies(thumbnails, np.concatenate([labels, own_labels[seen]]))
        return groups.lowest(copies, np.concatenate([uses, own_uses[seen]]))[: len(uses)]
