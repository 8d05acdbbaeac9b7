"""What a MODEL argument stands for: one checkpoint, or several that vote."""

from pathlib import Path

from cudacnn.config import recipe_names
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.folders import BEST, LAST
from cudacnn.runs.history import Row
from cudacnn.system.console import say

MODEL_SUFFIXES = (".safetensors", ".onnx", ".yaml", ".yml")


def find_checkpoints(model: str | Path | None) -> list[Path]:
    """The files that a MODEL stands for: one, or one for each fold of a cross-validation.

    Says which they are, since a config or a default may stand for any of several runs.
    """
    run = folders.find_run(model)
    folds = folders.trained_folds(run)
    paths = [folders.find_model(each) for each in folds or [run]]
    for path in paths:
        say(f"model: {folders.describe_model(path)}")
    if folds and folders.origin_of(run) and not folders.is_finished(run):
        say(f"{run} has not finished, so only those folds vote")
    return paths


def is_model(argument: str) -> bool:
    """Tells a MODEL from an image or a folder of images, without opening either."""
    path = Path(argument)
    if path.is_dir():
        return bool(folders.is_trained(path) or folders.origin_of(path))
    return path.suffix.lower() in MODEL_SUFFIXES or argument in recipe_names()


def whole_history(checkpoint: Checkpoint) -> list[Row]:
    """Every epoch of the checkpoint's run, though a best checkpoint records only up to its own."""
    own, last = checkpoint.record.progress.history, checkpoint.path.with_name(LAST)
    if checkpoint.path.name != BEST or not last.is_file():
        return own
    later = read_checkpoint(last).record.progress.history
    return later if later[: len(own)] == own else own
