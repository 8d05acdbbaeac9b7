"""Trains image classifiers from a YAML file.

run = cudacnn.train("quickstart", {"train.epochs": 5})
cudacnn.load(run).predict(["shirt.png"])
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudacnn.api.arrays import Images, Labels
    from cudacnn.api.classifier import Classifier

__all__ = ["load", "train"]
__version__ = "0.3.0"

# Git on Windows may check out the links to kernels/, layers/ and configs/ as text files.
if Path(__file__).with_name("kernels").is_file():
    __path__.append(str(Path(__file__).parent.parent))


def train(
    config: str | Path | Mapping[str, object] | None = None,
    *overrides: str | Mapping[str, object],
    images: "Images | None" = None,
    labels: "Labels | None" = None,
    folds: int | None = None,
    output: str | Path | None = None,
    resume: bool | str | Path = False,
    device: str = "auto",
) -> Path:
    """Trains from a file, a recipe's name or a dict, and returns the run's folder.

    Overrides are strings such as "train.epochs=3", or dicts such as {"train.epochs": 3}.
    `images` (an array, or a list of what `predict` takes) and `labels` replace `data.path`.
    `folds` cross-validates; the folder then holds out_of_fold.csv, and its folds vote.
    `resume` goes on with that run or, if it is True, with `output` or else the newest run.
    """
    from cudacnn.api import training

    if folds is not None:
        overrides = (*overrides, {"data.folds": folds})
    return training.train(config, overrides, images, labels, output, resume, device)


def load(
    model: str | Path | Sequence[str | Path] | None = None, device: str = "auto"
) -> "Classifier":
    """Opens a run's folder, a checkpoint, or a config's newest run; by default the newest run.

    A list of models votes as one.
    """
    from cudacnn.api.classifier import Classifier
    from cudacnn.errors import InputError

    if isinstance(model, list | tuple):
        if not model:
            raise InputError("the list of models is empty")
        return Classifier.open(model, device)
    return Classifier.open([None if model is None else str(model)], device)
