"""Turns a user's files into labelled, split and normalised images."""

import importlib
from typing import TYPE_CHECKING

from cudacnn.data import limits  # noqa: F401  (it must set OpenCV's limit before that loads)
from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.folders import find_images

# These come with dozens of modules, which a command or a worker imports only if it uses them.
LATE = {
    "DataOptions": "options",
    "HeldOut": "held_out",
    "Provenance": "provenance",
    "load_dataset": "load",
    "load_held_out": "held_out",
    "load_labelled": "held_out",
    "prepare": "preprocessing.preparation",
}
if TYPE_CHECKING:
    from cudacnn.data.held_out import HeldOut, load_held_out, load_labelled
    from cudacnn.data.load import load_dataset
    from cudacnn.data.options import DataOptions
    from cudacnn.data.preprocessing.preparation import prepare
    from cudacnn.data.provenance import Provenance
else:

    def __getattr__(name: str) -> object:
        if name not in LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{LATE[name]}"), name)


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
