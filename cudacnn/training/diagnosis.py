"""Explains why a run diverged, or learned nothing."""

from pathlib import Path

import numpy as np

from cudacnn.config import Config
from cudacnn.errors import Failure
from cudacnn.inference.metrics import is_at_chance
from cudacnn.kernels.backend import Precision
from cudacnn.layers.base import Activated
from cudacnn.runs import folders
from cudacnn.runs.history import Row

FP16_ADVICE = ". Values over 65,504 overflow fp16, so `train.precision=fp32` may also help"


class Diverged(Failure):
    pass


def diverged(config: Config, precision: Precision, steps_taken: int, folder: Path) -> Diverged:
    last_good = folders.checkpoint_in(folder, (folders.LAST, folders.BEST))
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


def chance_warning(row: Row, labels: np.ndarray) -> str | None:
    """`labels` are those that were scored: the validation ones, or else the training ones."""
    if labels.ndim == 2:
        return None  # accuracy has no single level of chance where an image has several labels
    counts, images = np.bincount(labels), len(labels)
    classes = int(np.count_nonzero(counts))
    if "val_balanced_accuracy" in row:
        score, chance, what = row["val_balanced_accuracy"], 1 / classes, "balanced validation"
    else:
        score, chance, what = row["train_accuracy"], counts.max() / images, "training"
    if not is_at_chance(score, chance, images) or classes == 1:
        return None
    return (
        f"this model is at chance: its {what} accuracy is {score:.1%}, and guessing gives "
        f"{chance:.1%}. Likely causes: a learning rate far too high or too low, labels that do "
        "not match the images, or augmentation that destroys them (see `cudacnn preview`)"
    )
