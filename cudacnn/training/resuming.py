"""Decides which run a `--resume` means, with what config, and in which folder it goes on."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import Config, load_config, parse_config, recipe_names
from cudacnn.errors import InputError
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.history import best_row
from cudacnn.system.distributed import init_process_group, launcher
from cudacnn.system.shell import command_line
from cudacnn.training.changes import weights_override


class Resumption(Struct, frozen=True):
    """What a `--resume` goes on with."""

    config: Config
    checkpoint: Checkpoint | None  # None if the run died before saving, or is a cross-validation
    folder: Path | None  # None for a new one


def find_resumption(
    wanted: str | Config | None, overrides: Sequence[str], given: Path | None, output: Path | None
) -> Resumption:
    """Finds the run. `wanted` names a config, or is one that has had the overrides applied."""

    def config_for(checkpoint: Checkpoint | None) -> Config:
        if isinstance(wanted, Config):
            return wanted
        return _config(wanted, overrides, folder, checkpoint)

    name = wanted if isinstance(wanted, str) else None
    if given and not given.exists():
        raise InputError(f"{given} does not exist")
    if given and given.is_file():
        folder, path = given.parent, given
    else:
        folder = given or output or folders.newest_run(name, trained=False)
        if output and folders.trained_folds(folder) and output.resolve() != folder.resolve():
            advice = f"copy {folder} to {output}, and resume that"
            raise InputError(f"a cross-validation goes on only in its own folder: {advice}")
        if not (newest := folders.newest_in(folder)):
            return Resumption(config_for(None), None, output or folder)
        path = newest
    checkpoint = _resumable(path)
    in_place = is_own(checkpoint, folder) and not (
        folders.users_file(folder) or is_behind(checkpoint, folder)
    )
    config = _with_saved_defaults(config_for(checkpoint), checkpoint)
    return Resumption(config, checkpoint, output or (folder if in_place else None))


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Reads the folder's newest checkpoint. Rank 0 chooses it, so that all ranks read the same."""
    path = init_process_group().broadcast(folders.newest_in(folder))
    return read_checkpoint(path) if path else None


def resume_command(path: Path, device: str) -> str:
    words = ["cudacnn", "train", "--resume", str(path.absolute())]
    if (ranks := init_process_group().size) > 1:
        words = [launcher(), "-n", str(ranks), *words]
    if device != "auto":
        words += ["--device", device]
    return command_line(*words)


def is_own(checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether it is that folder's last or best checkpoint."""
    path = checkpoint.path
    return path.name in (folders.LAST, folders.BEST) and path.parent.resolve() == folder.resolve()


def is_behind(checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether resuming it in that folder would overwrite a later checkpoint."""
    try:
        last = read_checkpoint(folder / folders.LAST).record.progress
    except InputError:
        return False
    ours = checkpoint.record.progress
    return (ours.epoch, ours.step) < (last.epoch, last.step)


def best_so_far(checkpoint: Checkpoint) -> Path | None:
    """The file that holds the best epoch of its history, if one still exists."""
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
        advice = f"start a new run from it with {weights_override(path)}"
        raise InputError(f"cannot resume {path}: it holds weights, but no training state; {advice}")
    return checkpoint


def _with_saved_defaults(config: Config, checkpoint: Checkpoint) -> Config:
    """A run keeps the `calibrate` and `data.layout` that it began with, unless they are stated."""
    if "calibrate" not in config.places:
        config = replace(config, calibrate=checkpoint.config.calibrate)
    if "layout" in config.data.model_fields_set:
        return config
    layout = {"layout": checkpoint.config.data.layout}
    return replace(config, data=config.data.model_copy(update=layout))


def _config(
    name: str | None, overrides: Sequence[str], folder: Path, checkpoint: Checkpoint | None
) -> Config:
    """The run's saved config or, given `name`, that config with the run's earlier overrides."""
    origin = checkpoint.record if checkpoint else folders.origin_of(folder)
    if not origin:
        raise InputError(f"{folder} holds no run to resume")
    if name == origin.source and name in recipe_names() and not Path(name).is_file():
        name = None  # a later release may have changed the recipe, but the run keeps its own
    if name and Path(name).resolve() != (folder / folders.CONFIG).resolve():
        return load_config(name, overrides, origin.overrides)
    if checkpoint and not name:
        config = parse_config(checkpoint.config.to_yaml(), origin.name, overrides, origin.source)
    else:
        config = load_config(folder / folders.CONFIG, overrides)
    applied = origin.overrides + config.overrides
    return replace(config, name=origin.name, source=origin.source, overrides=applied)
