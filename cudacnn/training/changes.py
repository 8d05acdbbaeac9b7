"""Decides which changes of config or data a resumed run can take."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.errors import InputError
from cudacnn.layers.options import Tuning
from cudacnn.runs.checkpoint import Checkpoint, Choices
from cudacnn.system.shell import command_line
from cudacnn.training.step.lr_schedule import LrSchedule

SPLIT_KEYS = ("data.validation", "data.test", "data.folds", "data.fold", "data.seed")
FIXED = (
    *SPLIT_KEYS,
    "augment.crop",
    "data.normalize",
    "train.weights",
    "train.teacher",
    "train.metric",
)
FIXED_WITHIN_AN_EPOCH = ("train.batch_size", "train.seed", "train.sampling")
FIXED_FOR_SDCA = (*FIXED_WITHIN_AN_EPOCH, "train.weight_decay")  # it keeps a dual for each batch
MUTABLE_LAYER_KEYS = (*Tuning.model_fields, "dropout", "rate", "method", "loss_weight")


def accepted_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Describes each difference from the checkpoint's config, or refuses them."""
    old, new = flattened(checkpoint.config), flattened(config)
    if config.data.fit == "auto":  # a resumed run keeps the fit that it began with
        new["data.fit"] = old["data.fit"]
    changes = {
        key: f"{key}: {old.get(key, 'none')} -> {new.get(key, 'none')}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    record = checkpoint.record
    fixed = FIXED + FIXED_FOR_SDCA if "sdca" in record.optimizers.values() else FIXED
    for key, change in changes.items():
        reshapes = key.startswith("network") and key.split(".")[-1] not in MUTABLE_LAYER_KEYS
        if reshapes or key.startswith(fixed):
            raise _cannot_resume(checkpoint, f"the config has changed ({change})")
        if key.startswith(FIXED_WITHIN_AN_EPOCH) and record.progress.step:
            reason = f"it stopped within an epoch, whose batches would change ({change})"
            raise _cannot_resume(checkpoint, reason)
    return list(changes.values())


def kept_choices(checkpoint: Checkpoint, config: Config) -> Choices:
    """What the run's probe decided, except for the keys that have been changed since."""
    old, new = checkpoint.config.train, config.train
    choices = checkpoint.record.choices.items()
    return {key: value for key, value in choices if getattr(old, key) == getattr(new, key)}


def require_same_data(checkpoint: Checkpoint, dataset: Dataset) -> None:
    record = checkpoint.record
    if record.classes != dataset.classes:
        old, new = set(record.classes), set(dataset.classes)
        words = [f"`{name}` is {'gone' if name in old else 'new'}" for name in sorted(old ^ new)]
        difference = ", ".join(words[:10]) or "their order"
        raise _cannot_resume(checkpoint, f"the classes have changed ({difference})")
    if record.preprocessing.layout != dataset.preprocessing.layout:
        layouts = f"{record.preprocessing.layout} -> {dataset.preprocessing.layout}"
        raise _cannot_resume(checkpoint, f"the data is stored differently ({layouts})")
    for split in "train", "validation", "unlabelled":
        if record.fingerprint.get(split) != dataset.fingerprint.get(split):
            reason = f"the data has changed: the {split} split has other images or labels"
            raise _cannot_resume(checkpoint, reason)


def continued_arrays(checkpoint: Checkpoint, lr_schedule: LrSchedule) -> dict[str, np.ndarray]:
    """The checkpoint's tensors, for that schedule. Refuses one that they cannot continue."""
    record, arrays = checkpoint.record, checkpoint.arrays
    for name, spec in lr_schedule.optimizer_specs.items():
        if (before := record.optimizers.get(name, spec.optimizer)) != spec.optimizer:
            reason = f"the optimizer of `{name}` has changed ({before} -> {spec.optimizer})"
            raise _cannot_resume(checkpoint, reason)
    if (begun := record.progress.epoch + bool(record.progress.step)) > lr_schedule.epochs:
        reason = f"it has reached epoch {begun}, past train.epochs={lr_schedule.epochs}"
        raise _cannot_resume(checkpoint, reason)
    if lr_schedule.options.average:
        return arrays
    return {name: arrays.get(f"{name}:unaveraged", array) for name, array in arrays.items()}


def weights_override(path: Path) -> str:
    return command_line(f"train.weights={path}")


def _cannot_resume(checkpoint: Checkpoint, reason: str) -> InputError:
    advice = f"undo that, or start a new run from it with {weights_override(checkpoint.path)}"
    return InputError(f"cannot resume {checkpoint.path}: {reason}; {advice}")


def flattened(config: Config) -> dict[str, object]:
    """Every value, by its dotted key."""
    return dict(_flattened(config.resolved(), ""))


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if key == "network":
        value = {layer["name"]: layer for layer in value}
    if isinstance(value, dict):
        for step, child in value.items():
            yield from _flattened(child, f"{key}.{step}" if key else step)
    else:
        yield key, value
