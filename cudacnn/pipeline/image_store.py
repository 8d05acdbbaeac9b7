"""Gets stored images to the device: all at once where they fit, else a batch at a time."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudacnn.data.dataset import is_mapped, read_rows
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.tensor import Tensor

PIECE_BYTES = 8 << 20
READERS = 4  # one core cannot copy photos as fast as a large GPU uses them


class ImageStore(ABC):
    """Keeps rows of `images` in `tensor`, a buffer on the device."""

    def __init__(self, images: np.ndarray, rows: int) -> None:
        self.images = images
        self.tensor = Tensor("images", (rows, *images.shape[1:]), images.dtype, (), persistent=True)
        self._order: np.ndarray | None = None

    def attach(self, images: np.ndarray, order: np.ndarray | None = None) -> None:
        """Takes another array with rows of the same shape. Row i then means `images[order[i]]`."""
        self.images, self._order = images, order

    @abstractmethod
    def place(self, backend: Backend, rows: np.ndarray, half: int) -> np.ndarray:
        """Makes those rows of `images` available, and returns their rows in `tensor`.

        Callers alternate `half`, and wait for the work that used it last.
        """

    def preload(self, backend: Backend) -> None:  # noqa: B027  (optional to override)
        """Uploads whatever can be uploaded before it is asked for."""

    def _copy(self, backend: Backend, rows: np.ndarray, first_row: int) -> None:
        rows = rows if self._order is None else self._order[rows]
        if not is_mapped(self.images) and (span := _as_slice(rows)):
            backend.write_ahead(self.tensor, self.images[span], first_row)
            return
        length = max(PIECE_BYTES // self.images[0].nbytes, 1)
        if len(rows) <= length:
            backend.write_ahead(self.tensor, read_rows(self.images, rows), first_row)
            return
        with ThreadPoolExecutor(READERS) as pool:
            for wave in range(0, len(rows), length * READERS):
                starts = range(wave, min(wave + length * READERS, len(rows)), length)
                pieces = pool.map(lambda at: read_rows(self.images, rows[at : at + length]), starts)
                for start, piece in zip(starts, pieces, strict=True):
                    backend.write_ahead(self.tensor, piece, first_row + start)


class Resident(ImageStore):
    """The whole data set, uploaded once."""

    def __init__(self, images: np.ndarray) -> None:
        super().__init__(images, len(images))
        self._uploaded = False

    def preload(self, backend: Backend) -> None:
        if self._uploaded:
            return
        self._copy(backend, np.arange(self.tensor.shape[0]), 0)
        self._uploaded = True

    def place(self, backend: Backend, rows: np.ndarray, half: int) -> np.ndarray:
        self.preload(backend)
        return rows


class Streamed(ImageStore):
    """A double buffer: the host fills `capacity` images while the device reads the other half."""

    def __init__(self, images: np.ndarray, capacity: int) -> None:
        super().__init__(images, 2 * capacity)
        self.capacity = capacity

    def place(self, backend: Backend, rows: np.ndarray, half: int) -> np.ndarray:
        first_row = half * self.capacity
        if rows.ndim == 1 and _as_slice(rows):  # as in prediction, where sorting would be felt
            self._copy(backend, rows, first_row)
            return np.arange(first_row, first_row + len(rows))
        needed, places = np.unique(rows, return_inverse=True)
        self._copy(backend, needed, first_row)
        return places.reshape(rows.shape) + first_row


def _as_slice(rows: np.ndarray) -> slice | None:
    """The slice that selects the same rows, if they are consecutive."""
    listed = rows.tolist()
    if listed and listed == list(range(listed[0], listed[0] + len(listed))):
        return slice(listed[0], listed[-1] + 1)
    return None
