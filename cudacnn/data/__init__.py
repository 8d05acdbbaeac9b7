"""Turns a user's files into labelled, split and normalised images.

`load.load_dataset` does so. It is not imported here, since workers and `predict` do without it.
"""

from cudacnn.data import limits  # noqa: F401  (it must set OpenCV's limit before that loads)
from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.folders import find_images

__all__ = ["DataSplit", "Dataset", "Preprocessing", "find_images"]
