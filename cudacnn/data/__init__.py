"""Turns a user's files into labelled, split and normalised images."""

from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.folders import find_images
from cudacnn.data.held_out import HeldOut, load_held_out, load_labelled
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.data.provenance import Provenance

__all__ = [
    "DataOptions",
    "DataSplit",
    "Dataset",
    "HeldOut",
    "Preprocessing",
    "Provenance",
    "find_images",
    "load_dataset",
    "load_held_out",
    "load_labelled",
    "prepare",
]
