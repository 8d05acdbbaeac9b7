"""Groups near-copies: resized, recompressed, mirrored, turned or cropped images, and video frames.

Each image's nearest neighbours in its class are aligned with it. A pair's residual is 1 minus the
correlation of their detail. Unrelated photos leave about 0.8, and copies under 0.1. But distinct
garments, X-rays or parts under a fixed camera can leave 0.01, so a small residual is not enough.
Either the pair must be far closer than its surroundings are, or it must belong to a cluster that
shows itself to be one scene.
"""

from collections.abc import Callable

import numpy as np

from cudacnn.data.parallel import parallel_map
from cudacnn.data.splits import alignment, groups, neighbours
from cudacnn.data.workers import in_worker, workers_for

Thumbnails = Callable[[np.ndarray], np.ndarray]  # reads those of some rows

NEIGHBOURS = 10  # the last two stand for an image's surroundings
CANDIDATES = 4  # the first of them, which may be its copies
COPY_RESIDUAL = 0.15  # the largest residual of a copy
# The largest ratio of a copy's residual to that of its surroundings, as in Lowe's ratio test. It
# falls with the class's typical surroundings, since look-alikes come close by chance.
TYPICAL_RESIDUALS, RATIOS = (0.125, 0.5), (0.05, 0.2)
TYPICAL_OF = 15  # images of a class
FRAME_RESIDUAL = 0.07  # the largest residual between consecutive video frames
TIGHT_RESIDUAL = 0.02  # most copies leave less, and most look-alikes more
UNRELATED_RESIDUAL, RANDOM_PAIRS = 0.6, 96
# A still scene is at most this share of its class, and at least this share of the class's pairs
# are unrelated, or fewer if the scene's files are consecutive.
LARGEST_SHARE, VARIETY, VARIETY_IN_SEQUENCE = 0.6, 0.5, 0.35
# Neighbours are aligned only if their descriptors are near, and in a large set, very near.
NEAR_DISTANCE = 0.35
LARGE_SET, VERY_NEAR_RATIO, VERY_NEAR_DISTANCE = 2000, 0.45, 0.04
THOROUGH_SECONDS, QUICK_SECONDS = 1e-3, 1e-4  # an image, roughly: in a small set, and a large one
IMAGES_AT_ONCE = 2**16  # of whole classes, which bounds the memory
PIECE = 256  # thumbnails converted to floats at once
BATCH = 64  # pairs aligned at once

LINK = np.dtype([("image", np.int64), ("other", np.int64), ("residual", np.float32)])


def find_near_copies(read: Thumbnails, labels: np.ndarray) -> np.ndarray:
    """Groups the near-copies in each class. Those under different labels cannot flatter a score."""
    from threadpoolctl import threadpool_limits

    found, thorough = np.arange(len(labels)), len(labels) < LARGE_SET
    seconds = len(labels) * (THOROUGH_SECONDS if thorough else QUICK_SECONDS)
    classes = [rows for rows in groups.members(labels) if len(rows) > 1]
    batches = np.cumsum([*map(len, classes)]) // IMAGES_AT_ONCE
    with threadpool_limits(1), workers_for(seconds):
        for batch in groups.members(batches):
            search = _Search(read, [classes[at] for at in batch])
            found[search.rows] = search.rows[search.groups(thorough)]
    return found


class _Search:
    """Searches several classes at once, so that every step has work for all the cores."""

    def __init__(self, read: Thumbnails, classes: list[np.ndarray]) -> None:
        self.read, self.rows = read, np.concatenate(classes)
        self.labels = np.repeat(np.arange(len(classes)), [*map(len, classes)])
        self.classes = groups.members(self.labels)
        pieces = np.array_split(self.rows, len(self.rows) // PIECE + 1)
        self.pixels = np.concatenate(
            [*parallel_map(lambda piece: neighbours.coarsened(read(piece)), pieces)]
        )
        self.nearest = neighbours.nearest(self.pixels, self.classes, NEIGHBOURS)

    def groups(self, thorough: bool) -> np.ndarray:
        links, clusters = self._links(thorough)
        in_scene = self._in_scenes(clusters, links)
        found = np.where(in_scene, clusters, np.arange(len(clusters)))
        links = links[found[links["image"]] != found[links["other"]]]
        copies = links[self._stand_out(links, clusters, in_scene)]
        return groups.joined(found, copies["image"], copies["other"])

    def _links(self, thorough: bool) -> tuple[np.ndarray, np.ndarray]:
        """The pairs that may be copies, and the clusters of those that are as close as frames."""
        clusters, distances = np.arange(len(self.rows)), self.nearest["distance"]
        searching, links = np.ones(len(clusters), bool), []

        def link(images: np.ndarray, others: np.ndarray) -> np.ndarray:
            pairs = np.empty(len(images), LINK)
            pairs["image"], pairs["other"] = images, others
            pairs["residual"] = self._residuals(images, others)
            links.append(pairs[pairs["residual"] < COPY_RESIDUAL])
            close = pairs[pairs["residual"] < FRAME_RESIDUAL]
            return groups.joined(clusters, close["image"], close["other"])

        for rank in range(NEIGHBOURS):
            others, distance = self.nearest["position"][:, rank], distances[:, rank]
            stands_out = distance < VERY_NEAR_RATIO * distances[:, -1]
            searching &= distance < NEAR_DISTANCE
            searching &= thorough | stands_out | (distance < VERY_NEAR_DISTANCE)
            # A pair that stands out is aligned in any case, as its cluster may be no scene.
            chosen = searching & ((clusters != clusters[others]) | stands_out & (rank < CANDIDATES))
            clusters = link(np.flatnonzero(chosen), others[chosen])
            if rank + 1 >= CANDIDATES:  # go on only where the copies have not run out
                searching &= clusters == clusters[others]
        # All of a frame's neighbours may lie on one side of it, so try the next file too.
        chosen = (np.bincount(clusters)[clusters[:-1]] > CANDIDATES) & (np.diff(self.labels) == 0)
        frames = np.flatnonzero(chosen & (np.diff(clusters) != 0))
        clusters = link(frames, frames + 1)
        return np.concatenate(links), clusters

    def _in_scenes(self, clusters: np.ndarray, links: np.ndarray) -> np.ndarray:
        """Marks the clusters that are their own surroundings, and yet are copies or frames.

        Look-alikes form such clusters too. But they do not change smoothly from file to file, and
        they resemble the rest of their class.
        """
        count, in_scene = len(clusters), np.zeros(len(clusters), bool)
        enclosed = clusters[self.nearest["position"][:, -2]] == clusters
        least = np.full(count, np.inf)
        for end in "image", "other":
            np.minimum.at(least, links[end], links["residual"])
        sizes = np.bincount(clusters)
        large = (sizes >= NEIGHBOURS) & (2 * np.bincount(clusters, enclosed) > sizes)
        members, doubtful = np.flatnonzero(large[clusters]), []
        for cluster in (members[each] for each in groups.members(clusters[members])):
            if self._changes_smoothly(cluster):
                in_scene[cluster] = True
            elif len(cluster) <= LARGEST_SHARE * len(self.classes[self.labels[cluster[0]]]):
                if np.mean(np.diff(cluster) == 1) >= 0.9:
                    doubtful.append((cluster, VARIETY_IN_SEQUENCE))
                elif np.median(least[cluster]) < TIGHT_RESIDUAL:
                    doubtful.append((cluster, VARIETY))
        variety = self._variety({int(self.labels[cluster[0]]) for cluster, _ in doubtful})
        for cluster, needed in doubtful:
            in_scene[cluster] = variety[self.labels[cluster[0]]] >= needed
        return in_scene

    def _changes_smoothly(self, cluster: np.ndarray) -> bool:
        """Whether consecutive files are much closer than random ones, as a video's frames are."""
        in_order, shuffled = (
            np.median(1 - np.vecdot(self.pixels[order[1:]], self.pixels[order[:-1]]))
            for order in (cluster, np.random.default_rng(0).permutation(cluster))
        )
        return bool(in_order < shuffled / 4)

    def _variety(self, labels: set[int]) -> dict[int, float]:
        """For each of these classes, the share of its pairs of images that are unrelated."""
        pairs = [
            np.random.default_rng(0).choice(self.classes[label], (RANDOM_PAIRS, 2))
            for label in labels
        ]
        residuals = self._residuals(*np.array(pairs, int).reshape(-1, 2).T)
        shares = (residuals > UNRELATED_RESIDUAL).reshape(-1, RANDOM_PAIRS).mean(1)
        return dict(zip(labels, shares.tolist(), strict=True))

    def _stand_out(
        self, links: np.ndarray, clusters: np.ndarray, in_scene: np.ndarray
    ) -> np.ndarray:
        """Marks the links that pass the ratio test, against both their images and their class."""
        labels, samples = self.labels[links["image"]], {}
        for label in np.unique(labels).tolist():
            others = self.classes[label][~in_scene[self.classes[label]]]
            samples[label] = np.random.default_rng(0).permutation(others)[:TYPICAL_OF]
        surroundings = np.full(len(clusters), np.nan)
        is_small = np.bincount(clusters)[clusters] < NEIGHBOURS

        def measure(*images: np.ndarray) -> None:
            """Measures residuals to the last two neighbours outside an image's small cluster.

            The lesser counts, since alignment can fail.
            """
            new = np.unique(np.concatenate([np.zeros(0, int), *images]))
            new = new[np.isnan(surroundings[new])]
            near = self.nearest["position"][new]
            is_own = (clusters[near] == clusters[new, None]) & is_small[new, None]
            last = np.take_along_axis(near, np.argsort(~is_own, 1, kind="stable")[:, -2:], 1)
            surroundings[new] = self._residuals(new.repeat(2), last.ravel()).reshape(-1, 2).min(1)

        measure(*samples.values())
        typical = np.ones(len(self.classes))
        for label, sample in samples.items():
            typical[label] = np.median(surroundings[sample]) if len(sample) else 1
        needed = links["residual"] / np.interp(typical, TYPICAL_RESIDUALS, RATIOS)[labels]
        copies = needed < typical[labels]
        for end in "image", "other":
            measure(links[end][copies])
            copies &= needed < surroundings[links[end]]
        return copies

    def _residuals(self, images: np.ndarray, others: np.ndarray) -> np.ndarray:
        def task(first: int) -> np.ndarray:
            part = slice(first, first + BATCH)
            moving, fixed = (self.read(self.rows[each[part]]) for each in (images, others))
            return in_worker(_aligned_residuals, moving, fixed)

        parts = parallel_map(task, range(0, len(images), BATCH))
        return np.concatenate([np.zeros(0, np.float32), *parts])


def _aligned_residuals(moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    first_guesses = neighbours.best_warps(*map(neighbours.coarsened, (moving, fixed)))
    return 1 - alignment.similarity(fixed, moving, first_guesses)
