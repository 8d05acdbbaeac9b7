"""Decides which run a `--resume` means, with what config, and in which folder it goes on."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudacnn.config import Config, load_config, parse_config
from cudacnn.errors import InputError
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.history import best_row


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
        home, path = given.parent, given
    else:
        home = given or output or folders.newest_run(name, trained=False)
        if not (newest := folders.checkpoint_in(home, (folders.LAST, folders.BEST))):
            return Resumption(_config(name, overrides, home, None), None, output or home)
        path = newest
    checkpoint = _resumable(path)
    stays = is_own(checkpoint, home) and not (
        folders.users_file(home) or is_behind(checkpoint, home)
    )
    config = _config(name, overrides, home, checkpoint)
    return Resumption(config, checkpoint, output or (home if stays else None))


def is_own(checkpoint: Checkpoint, folder: Path) -> bool:
    path = checkpoint.path
    return path.name in (folders.LAST, folders.BEST) and path.parent.resolve() == folder.resolve()


def is_behind(checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether going on from it in that folder would overwrite later work."""
    try:
        last, ours = (
            read_checkpoint(folder / folders.LAST).record.progress,
            checkpoint.record.progress,
        )
    except InputError:
        return False
    return (ours.epoch, ours.step) < (last.epoch, last.step)


def best_so_far(checkpoint: Checkpoint) -> Path | None:
    """The file that holds the best epoch of its history, if that is at hand."""
    best = best_row(checkpoint.record.progress.history, checkpoint.config.train.metric)
    for path in checkpoint.path.with_name(folders.BEST), checkpoint.path:
        with contextlib.suppress(InputError):
            progress = read_checkpoint(path).record.progress
            if progress.history[-1:] == [best] and not progress.step:
                return path
    return None


def _resumable(path: Path) -> Checkpoint:
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        if path.name == folders.LAST and (best := path.with_name(folders.BEST)).is_file():
            raise InputError(f"{error}; you can resume from {best} instead") from None
        raise
    if not checkpoint.record.optimizers:
        cure = f"start a new run from it with train.weights={path}"
        raise InputError(f"cannot resume {path}: it holds weights, but no training state; {cure}")
    return checkpoint


def _config(
    name: str | None, overrides: Sequence[str], home: Path, checkpoint: Checkpoint | None
) -> Config:
    """The run's own, or else that of `name` under the overrides that the run has had."""
    origin = checkpoint.record if checkpoint else folders.origin_of(home)
    if not origin:
        raise InputError(f"{home} holds no run to resume")
    if name and Path(name).resolve() != (home / folders.CONFIG).resolve():
        return load_config(name, overrides, origin.overrides)
    if checkpoint and not name:
        config = parse_config(checkpoint.config.to_yaml(), origin.name, overrides, origin.source)
    else:
        config = load_config(home / folders.CONFIG, overrides)
    applied = origin.overrides + config.overrides
    return replace(config, name=origin.name, source=origin.source, overrides=applied)
