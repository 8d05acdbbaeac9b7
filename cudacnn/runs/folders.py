"""Run folders: finding them, and locking one to write in."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, convert
from msgspec.structs import asdict

from cudacnn.config import Config, find_config, recipe_names, source_of
from cudacnn.config.document import suggestion
from cudacnn.config.schema import Override
from cudacnn.data.summary import SKIPPED_FILE
from cudacnn.errors import InputError
from cudacnn.runs.checkpoint import read_record
from cudacnn.system.files import replace_file

RESULTS = Path("Result")
CONFIG, LOG, METRICS, REPORT = "config.yaml", "log.txt", "metrics.csv", "report.html"
LAST, BEST = "last.safetensors", "best.safetensors"
OUT_OF_FOLD = "out_of_fold.csv"
SOURCE_LINE, OVERRIDES_LINE = "# cudacnn resolved this from ", "# with the overrides "


class Origin(Struct, frozen=True):
    """What a run's config.yaml says of where it came from, in its first lines."""

    source: str
    overrides: list[Override]

    @property
    def name(self) -> str:
        return Path(self.source).stem


def origin_of(folder: Path) -> Origin | None:
    """Reads the top of the folder's config.yaml. None if the folder is not a run's."""
    try:
        with (folder / CONFIG).open(encoding="utf-8") as file:
            first, second = file.readline(), file.readline()
        if not first.startswith(SOURCE_LINE):
            return None
        listed = second.removeprefix(OVERRIDES_LINE) if second.startswith(OVERRIDES_LINE) else "[]"
        overrides = convert(json.loads(listed), list[Override])
        return Origin(json.loads(first.removeprefix(SOURCE_LINE)), overrides)
    except (OSError, ValueError):
        return None


def write_config(folder: Path, config: Config) -> None:
    lines = [SOURCE_LINE + json.dumps(config.source)]
    if config.overrides:
        lines.append(OVERRIDES_LINE + json.dumps(config.overrides, default=asdict))
    replace_file(folder / CONFIG, "\n".join([*lines, config.to_yaml()]).encode())


def checkpoint_in(folder: Path) -> Path | None:
    """The checkpoint that a run's folder stands for: its best, or else its last."""
    return next(filter(Path.is_file, (folder / BEST, folder / LAST)), None)


def newest_in(folder: Path) -> Path | None:
    """The checkpoint that a run goes on from."""
    return next(filter(Path.is_file, (folder / LAST, folder / BEST)), None)


def fold_folder(folder: Path, fold: int | str) -> Path:
    return folder / f"fold-{fold}"


def trained_folds(folder: Path) -> list[Path]:
    """The folds that have a checkpoint, in order, if the folder is a cross-validation's."""
    found = () if checkpoint_in(folder) else folder.glob(fold_folder(folder, "*").name)
    runs = [fold for fold in found if origin_of(fold) and checkpoint_in(fold)]
    return sorted(runs, key=lambda run: (len(run.name), run.name))


def is_trained(folder: Path) -> bool:
    return bool(checkpoint_in(folder) or trained_folds(folder))


def newest_run(config: str | Path | None, trained: bool) -> Path:
    """The config's newest run, or any config's. With `trained`, finished runs come first."""
    if config is not None and Path(config).name == CONFIG and origin_of(Path(config).parent):
        return Path(config).parent
    wanted = None if config is None else source_of(find_config(config))
    folders = [
        folder
        for folder in RESULTS.glob("*")
        if (origin := origin_of(folder)) and wanted in (None, origin.source)
        if not trained or is_trained(folder)
    ]
    if not folders:
        whose = "" if config is None else f" of {config}"
        raise InputError(f"there is no run{whose} in {RESULTS}/; train one, or name its folder")
    folders.sort(key=_last_written, reverse=True)
    return next(filter(is_finished, folders), folders[0]) if trained else folders[0]


def is_finished(folder: Path) -> bool:
    """Whether the run reached its last epoch, or stopped early for lack of patience."""
    if folds := trained_folds(folder):
        return (folder / OUT_OF_FOLD).exists() and all(map(is_finished, folds))
    try:
        return read_record(folder / LAST).progress.finished
    except InputError:
        return False


def _last_written(folder: Path) -> int:
    if folds := trained_folds(folder):
        return max(map(_last_written, folds))
    return (newest_in(folder) or folder / CONFIG).stat().st_mtime_ns


def find_model(model: str | Path | None) -> Path:
    """The one checkpoint that a run's folder, a file, or a config stands for."""
    if (found := find_run(model)).is_file():
        return found
    if folds := trained_folds(found):
        raise InputError(f"{found} holds a model for each fold; name one, such as {folds[0]}")
    if not (checkpoint := checkpoint_in(found)):
        raise InputError(f"{found} holds no checkpoint")
    return checkpoint


def find_run(model: str | Path | None) -> Path:
    """The checkpoint or folder that was named, or else the config's newest run."""
    path = Path(model or "")
    if path.is_file() and path.suffix.lower() not in (".yaml", ".yml"):
        return path
    if model and not path.exists() and (path.suffix in (".safetensors", ".onnx") or path.parts[1:]):
        raise InputError(f"{path} does not exist")
    if model is not None and not path.exists() and str(model) not in recipe_names():
        run = RESULTS / path
        known = [*map(str, RESULTS.glob("*/")), *recipe_names()]
        nearest = suggestion(run if run.is_dir() else model, known)
        raise InputError(f"`{model}` is not a run's folder, a checkpoint or a config{nearest}")
    is_run = model and path.is_dir() and (is_trained(path) or str(model) not in recipe_names())
    return path if is_run else newest_run(model, trained=True)


def describe_model(checkpoint: Path) -> str:
    """The path, with a warning if its run is unfinished."""
    folder = checkpoint.parent
    is_unfinished = (
        checkpoint.name in (LAST, BEST) and origin_of(folder) and not is_finished(folder)
    )
    return f"{checkpoint}, of a run that has not finished" if is_unfinished else str(checkpoint)


def users_file(folder: Path) -> Path | None:
    """A file that a run would overwrite there, and that no run wrote."""
    names = CONFIG, LOG, METRICS, REPORT, OUT_OF_FOLD, SKIPPED_FILE
    paths = () if origin_of(folder) else (folder / name for name in names)
    return next((path for path in paths if path.exists()), None)


def require_free(folder: Path, resuming_its_run: bool) -> None:
    """Refuses a folder that holds a user's files, or the checkpoints of another run."""
    if is_trained(folder) and not resuming_its_run:
        cure = "go on with it by --resume, or choose another --output"
        raise InputError(f"{folder} already holds a run: {cure}")
    if path := users_file(folder):
        raise InputError(f"{path} would be overwritten: choose another --output")


@contextlib.contextmanager
def claim(folder: Path | None, name: str) -> Iterator[Path]:
    """Holds the folder's lock. With none given, takes the first free one of NAME, NAME-2, ..."""
    import filelock  # slow to import, and only training needs it

    try:
        folder = folder or _fresh_folder(name)
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is training in {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write in {folder or RESULTS}: {error.strerror}") from None
    with lock:
        yield folder


def _fresh_folder(name: str) -> Path:
    RESULTS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := RESULTS / (name if number == 1 else f"{name}-{number}")).mkdir()
            break
    return folder
