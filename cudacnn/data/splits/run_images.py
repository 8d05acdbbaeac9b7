"""The record, kept in each checkpoint, of which images a run trained on and which it held out."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.digests import are_among
from cudacnn.data.samples import TEST, TRAIN, VALIDATION
from cudacnn.data.splits import hashes
from cudacnn.data.splits.identities import Identities

# Uses are ordered TRAIN < VALIDATION < TEST < these. An image cannot be held out for a split that
# comes after its earlier use.
UNUSED = LEFT_OUT = TEST + 1
NO_DIGESTS = np.zeros(0, np.uint64)
READER_VERSION = 3  # raise it when the same files and keys would give other images or labels


class RunImages(Struct, frozen=True):
    """A run's images, as digests. `hashes`, unless empty, are of `seen` and then `test`."""

    seen: np.ndarray  # trained or validated on, by the run or by a model that it learned from
    validation: np.ndarray | None  # those of `seen`; None if the record does not say
    test: np.ndarray
    left_out: np.ndarray  # of the data's own validation and test splits, as copies of seen images
    hashes: np.ndarray
    reader: int = READER_VERSION  # of the code that listed and labelled them

    @staticmethod
    def of(splits: np.ndarray, images: Identities) -> "RunImages":
        train, validation, test, left_out = (
            np.flatnonzero(splits == split) for split in (TRAIN, VALIDATION, TEST, LEFT_OUT)
        )
        own, digests = np.concatenate([train, validation]), images.digests
        perceptual = _unless_blank(images.hashes[np.concatenate([own, test])])
        seen = digests[own]
        return RunImages(seen, digests[validation], digests[test], digests[left_out], perceptual)

    def having_seen(self, digests: np.ndarray, perceptual: np.ndarray) -> "RunImages":
        """Adds images that were learned from in another way, such as by the starting weights."""
        new = np.flatnonzero(~are_among(digests, self.seen))
        before, after = np.split(self.all_hashes, [len(self.seen)])
        joined = _unless_blank(np.concatenate([before, perceptual[new], after]))
        return replace(self, seen=np.concatenate([self.seen, digests[new]]), hashes=joined)

    @staticmethod
    def unknown() -> "RunImages":
        """An empty record, for weights that were trained elsewhere."""
        no_hashes = np.zeros((0, hashes.BYTES), np.uint8)
        return RunImages(NO_DIGESTS, NO_DIGESTS, NO_DIGESTS, NO_DIGESTS, no_hashes)

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray]) -> "RunImages":
        return RunImages(
            tensors["data:train"],
            tensors.get("data:validation"),
            tensors["data:test"],
            tensors["data:left_out"],
            tensors["data:hashes"],
            tensors["data:reader"].item(),
        )

    def tensors(self) -> dict[str, np.ndarray]:
        return {
            "data:train": self.seen,
            "data:validation": self.held_out(VALIDATION),
            "data:test": self.test,
            "data:left_out": self.left_out,
            "data:hashes": self.hashes,
            "data:reader": np.array([self.reader], np.uint8),
        }

    @property
    def has_old_rules(self) -> bool:
        """Whether the run began when the same files gave other images or labels."""
        return self.reader != READER_VERSION

    @property
    def all_hashes(self) -> np.ndarray:
        count = len(self.seen) + len(self.test)
        return self.hashes if len(self.hashes) else np.zeros((count, hashes.BYTES), np.uint8)

    def held_out(self, split: int) -> np.ndarray:
        digests = self.test if split == TEST else self.validation
        return NO_DIGESTS if digests is None else digests

    def own(self, split: int) -> np.ndarray:
        """A split's digests, in order. Without a validation split, inherited ones follow TRAIN."""
        if split != TRAIN:
            return self.held_out(split)
        validated = self.held_out(VALIDATION)
        starts = np.flatnonzero(self.seen == validated[0])[::-1] if len(validated) else ()
        ends = (at for at in starts if np.array_equal(self.seen[at:][: len(validated)], validated))
        return self.seen[: next(ends, None)]

    def uses(self, images: Identities) -> np.ndarray:
        """What the run did with each of these images: a split, or UNUSED."""
        uses = self._uses_by_digest(images.digests)
        # A photo that was saved again has a new digest, and its old one has vanished.
        known, known_hashes = np.concatenate([self.seen, self.test]), self.all_hashes
        vanished = np.flatnonzero(~are_among(known, images.digests) & known_hashes.any(1))
        unknown = np.flatnonzero((uses == UNUSED) & images.hashes.any(1))
        matches = hashes.match(images.hashes[unknown], known_hashes[vanished])
        found = matches >= 0
        uses[unknown[found]] = self._uses_by_digest(known[vanished[matches[found]]])
        return uses

    def _uses_by_digest(self, digests: np.ndarray) -> np.ndarray:
        # Splits that were kept whole may share an image, which `seen` then lists more often.
        validated, times = np.unique(self.held_out(VALIDATION), return_counts=True)
        seen = np.sort(self.seen)
        times_seen = seen.searchsorted(validated, "right") - seen.searchsorted(validated)
        only_validated = validated[times_seen <= times]
        tests = [are_among(digests, each) for each in (only_validated, seen, self.test)]
        return np.select(tests, [VALIDATION, TRAIN, TEST], UNUSED)

    def with_validation(
        self, digests: np.ndarray, given: np.ndarray, is_right: Callable[[np.ndarray], bool]
    ) -> "RunImages":
        """Completes a record that lacks its validation split, if these images include that.

        `given` is the data's own splits, and `is_right` checks some rows against the run's
        fingerprint of that split.
        """
        if self.validation is None:
            for rows in self._possible_validation(digests, given):
                if is_right(rows):
                    return replace(self, validation=digests[rows])
        return self

    def _possible_validation(self, digests: np.ndarray, given: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the sets of rows that may be the validation split.

        `seen` lists the training split and then the validation split, each in the data's order. So
        a carved validation split starts where that order first goes backwards.
        """
        yield np.flatnonzero(given == VALIDATION)
        pool = np.flatnonzero((given == TRAIN) & ~are_among(digests, self.test))
        distinct, firsts = np.unique(digests[pool], return_index=True)
        listed = self.seen[np.sort(np.unique(self.seen, return_index=True)[1])]
        listed = listed[are_among(listed, distinct)]
        backwards = np.flatnonzero(np.diff(firsts[np.searchsorted(distinct, listed)]) < 0) + 1
        # In a tiny set, it may by chance be the last few images.
        for start in backwards[:1] if len(backwards) else range(len(listed))[:-30:-1]:
            yield pool[are_among(digests[pool], listed[start:])]


def _unless_blank(perceptual: np.ndarray) -> np.ndarray:
    return perceptual if perceptual.any() else perceptual[:0]
