"""Turns a user's files into labelled, split and normalised images."""

from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.folders import find_images
from cudacnn.data.load import load_dataset, load_labelled, load_test_split
from cudacnn.data.options import DataOptions
from cudacnn.data.preparation import prepare

__all__ = [
    "DataOptions",
    "DataSplit",
    "Dataset",
    "Preprocessing",
    "find_images",
    "load_dataset",
    "load_labelled",
    "load_test_split",
    "prepare",
]
