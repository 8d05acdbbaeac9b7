"""Decides which run a `--resume` means, and whether what has changed since can apply to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cudacnn import runs
from cudacnn.checkpoint import Checkpoint, read_checkpoint
from cudacnn.config import Config, load_config, parse_config
from cudacnn.data import Dataset
from cudacnn.errors import InputError
from cudacnn.layers.options import Tuning
from cudacnn.training.engine import Engine

FIXED = ("augment.crop", "data.normalize", "train.weights", "train.metric")
FIXED_WITHIN_AN_EPOCH = ("train.batch_size", "train.seed", "train.sampling")
FIXED_FOR_SDCA = ("train.batch_size", "train.seed", "train.weight_decay")
FREE_IN_A_LAYER = (*Tuning.model_fields, "dropout", "rate", "method", "loss_weight")


@dataclass(frozen=True)
class Resumption:
    """With no checkpoint, the run died before its first. With no folder, it moves to a new one."""

    config: Config
    checkpoint: Checkpoint | None
    folder: Path | None


def find_resumption(
    name: str | None, overrides: Sequence[str], given: Path | None, output: Path | None
) -> Resumption:
    if given and not given.exists():
        raise InputError(f"{given} does not exist")
    if given and given.is_file():
        path: Path | None = given
        is_in_a_run = runs.source_of_run(given.parent) or not (given.parent / runs.CONFIG).exists()
        home = given.parent if is_in_a_run and given.name in (runs.LAST, runs.BEST) else None
    else:
        home = given or output or runs.newest_run(name, trained=False)
        path = runs.checkpoint_in(home, (runs.LAST, runs.BEST))
    if not path:
        assert home
        if not (source := runs.source_of_run(home)):
            raise InputError(f"{home} holds no run to resume")
        config = load_config(home / runs.CONFIG, overrides)
        return Resumption(
            replace(config, source=source, name=Path(source).stem), None, output or home
        )

    checkpoint = read_checkpoint(path)
    record = checkpoint.record
    if name:
        config = load_config(name, overrides, record.overrides)
    else:
        config = parse_config(record.config, record.name, overrides, record.source)
        config = replace(config, overrides=record.overrides + config.overrides)
    if home and name and Path(name).resolve() == (home / runs.CONFIG).resolve():
        config = replace(config, name=record.name, source=record.source)
    return Resumption(config, checkpoint, output or home)


def accepted_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Describes each difference from the checkpoint's config, or refuses them."""
    old, new = (dict(_flattened(c.resolved(), "")) for c in (checkpoint.config, config))
    changes = {
        key: f"{key}: {old.get(key, 'none')} -> {new.get(key, 'none')}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    fixed = FIXED + FIXED_FOR_SDCA * (config.train.optimizer == "sdca")
    for key, change in changes.items():
        if key.startswith(fixed) or (
            key.startswith("network") and key.split(".")[-1] not in FREE_IN_A_LAYER
        ):
            raise _refusal(checkpoint, f"the config has changed ({change})")
        if key.startswith(FIXED_WITHIN_AN_EPOCH) and checkpoint.record.progress.step:
            raise _refusal(
                checkpoint, f"it stopped within an epoch, whose batches would change ({change})"
            )
    return list(changes.values())


def require_same_data(checkpoint: Checkpoint, dataset: Dataset) -> None:
    record = checkpoint.record
    if record.classes != dataset.classes:
        gone, added = (
            set(record.classes) - set(dataset.classes),
            set(dataset.classes) - set(record.classes),
        )
        words = [f"`{name}` is gone" for name in sorted(gone)] + [
            f"`{name}` is new" for name in sorted(added)
        ]
        raise _refusal(
            checkpoint, f"the classes have changed ({', '.join(words[:10]) or 'their order'})"
        )
    for split in "train", "validation":
        if record.fingerprint.get(split) != dataset.fingerprint.get(split):
            raise _refusal(
                checkpoint, f"the data has changed: the {split} split has other images or labels"
            )
    if record.preprocessing.layout != dataset.preprocessing.layout:
        layouts = f"{record.preprocessing.layout} -> {dataset.preprocessing.layout}"
        raise _refusal(checkpoint, f"the data is stored differently ({layouts})")


def require_continuable(checkpoint: Checkpoint, engine: Engine) -> None:
    record, timetable = checkpoint.record, engine.timetable
    for name, learner in timetable.learners.items():
        if (before := record.optimizers.get(name, learner.optimizer)) != learner.optimizer:
            raise _refusal(
                checkpoint,
                f"the optimizer of `{name}` has changed ({before} -> {learner.optimizer})",
            )
    if (begun := record.progress.epoch + bool(record.progress.step)) > timetable.epochs:
        raise _refusal(
            checkpoint, f"it has reached epoch {begun}, past train.epochs={timetable.epochs}"
        )


def _refusal(checkpoint: Checkpoint, reason: str) -> InputError:
    cure = f"undo that, or start a new run from it with train.weights={checkpoint.path}"
    return InputError(f"cannot resume {checkpoint.path}: {reason}; {cure}")


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if key == "network":
        value = {layer["name"]: layer for layer in value}
    if isinstance(value, dict):
        for step, child in value.items():
            yield from _flattened(child, f"{key}.{step}" if key else step)
    else:
        yield key, value
