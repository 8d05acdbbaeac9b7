"""Explains why a run diverged, or learned nothing."""

from pathlib import Path

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.errors import Failure
from cudacnn.inference.metrics import is_at_chance
from cudacnn.kernels.backend import Precision
from cudacnn.layers.base import Activated
from cudacnn.runs import folders
from cudacnn.runs.history import Row

MIN_IMAGES = 10  # on fewer, a good model may well score as a guess does
FP16_ADVICE = ". Values over 65,504 overflow fp16, so `train.precision=fp32` may also help"


class Diverged(Failure):
    """The loss or the weights became NaN or infinite."""


def diverged(
    config: Config, precision: Precision, steps_taken: int, folder: Path | None = None
) -> Diverged:
    last_good = folder and folders.newest_in(folder)
    return Diverged(
        f"the loss or the weights became NaN or infinite by step {steps_taken + 1}: "
        f"{_divergence_cause(config, steps_taken)}"
        + (FP16_ADVICE if precision == "fp16" else "")
        + (f". The last good checkpoint is {last_good}" if last_good else "")
    )


def _divergence_cause(config: Config, steps_taken: int) -> str:
    for layer in config.layers:
        if isinstance(layer, Activated) and layer.activation in ("log", "sqrt", "reciprocal"):
            return f"layer `{layer.name}` may take the {layer.activation} of zero or less"
    if not steps_taken:
        return "it was so before any update, so check `init_scale` and `data.normalize`"
    rate = config.train.base_rate
    return (
        f"the learning rate of {rate:g} is probably too high: "
        f"try {rate / 10:g}, a `train.warmup` or a `train.clip`"
    )


def chance_warning(row: Row, dataset: Dataset) -> str | None:
    """Warns if the epoch is no better than guessing: out of fold, on validation or on training."""
    is_validated = "val_balanced_accuracy" in row and "oof_balanced_accuracy" not in row
    labels = ((is_validated and dataset.validation) or dataset.train).labels
    if labels.ndim == 2:
        return None  # accuracy has no single level of chance where an image has several labels
    counts = np.unique(labels, return_counts=True)[1]
    # A balanced accuracy is as uncertain as a plain one of this many images.
    chance, images = 1 / len(counts), len(counts) ** 2 / (1 / counts).sum()
    if is_validated:
        score, what = row["val_balanced_accuracy"], "balanced validation"
    elif "oof_balanced_accuracy" in row:
        score, what = row["oof_balanced_accuracy"], "balanced out-of-fold"
    else:
        score, what = row["train_accuracy"], "training"
        chance, images = counts.max() / len(labels), len(labels)
    if len(counts) == 1 or images < MIN_IMAGES or not is_at_chance(score, chance, round(images)):
        return None
    return (
        f"this model is at chance: its {what} accuracy is {score:.1%}, and guessing gives "
        f"{chance:.1%}. Likely causes: a learning rate far too high or too low, labels that do "
        "not match the images, or augmentation that destroys them (see `cudacnn preview`)"
    )
