"""What a MODEL argument stands for: one checkpoint, or several that vote."""

from pathlib import Path

from cudacnn.config import recipe_names
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.folders import BEST, LAST, checkpoint_in, describe_model, find_model, origin_of
from cudacnn.runs.history import Row
from cudacnn.system.console import say

FOLD_FOLDERS = "fold-*"
MODEL_SUFFIXES = (".safetensors", ".yaml", ".yml")


def find_checkpoints(model: str | Path | None) -> list[Path]:
    """One for each fold in a folder of folds; otherwise the one that `find_model` gives.

    Says which they are, since a config or a default may stand for any of several runs.
    """
    folds = _folds_in(Path(model)) if model else []
    paths = [find_model(fold) for fold in folds] or [find_model(model)]
    for path in paths:
        say(f"model: {describe_model(path)}")
    return paths


def is_model(argument: str) -> bool:
    """Tells a MODEL from an image or a folder of images, without opening either."""
    path = Path(argument)
    if path.is_dir():
        return bool(checkpoint_in(path) or origin_of(path) or _folds_in(path))
    return path.suffix.lower() in MODEL_SUFFIXES or argument in recipe_names()


def whole_history(checkpoint: Checkpoint) -> list[Row]:
    """The best checkpoint's own history ends at its epoch, so prefer that of the run's last."""
    own, last = checkpoint.record.progress.history, checkpoint.path.with_name(LAST)
    if checkpoint.path.name != BEST or not last.is_file():
        return own
    later = read_checkpoint(last).record.progress.history
    return later if later[: len(own)] == own else own


def _folds_in(folder: Path) -> list[Path]:
    runs = [fold for fold in folder.glob(FOLD_FOLDERS) if origin_of(fold)]
    return [] if checkpoint_in(folder) else sorted(runs, key=lambda run: (len(run.name), run.name))
