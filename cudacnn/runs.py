"""Run folders: finding them, and claiming one to write in."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import filelock

from cudacnn.config import Config, find_config, recipe_names, source_of
from cudacnn.errors import InputError
from cudacnn.files import replace_file

RESULTS = Path("Result")
CONFIG, LOG, METRICS, REPORT = "config.yaml", "log.txt", "metrics.csv", "report.html"
LAST, BEST = "last.safetensors", "best.safetensors"
HEADER = "# cudacnn resolved this from "


def source_of_run(folder: Path) -> str | None:
    """The config that a run came from; None if the folder is not a run's."""
    try:
        with (folder / CONFIG).open(encoding="utf-8") as file:
            line = file.readline()
        return json.loads(line[len(HEADER) :]) if line.startswith(HEADER) else None
    except (OSError, ValueError):
        return None


def write_config(folder: Path, config: Config) -> None:
    text = f"{HEADER}{json.dumps(config.source)}\n{config.to_yaml()}"
    replace_file(folder / CONFIG, text.encode())


def checkpoint_in(folder: Path, names: tuple[str, str] = (BEST, LAST)) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def newest_run(config: str | Path | None, trained: bool) -> Path:
    """Of that config, or of any. A `trained` one has a checkpoint."""
    if config is not None and Path(config).name == CONFIG and source_of_run(Path(config).parent):
        return Path(config).parent
    wanted = None if config is None else source_of(find_config(config))
    folders = [
        folder
        for folder in RESULTS.glob("*")
        if (source := source_of_run(folder)) and wanted in (None, source)
        if not trained or checkpoint_in(folder)
    ]
    if not folders:
        whose = "" if config is None else f" of {config}"
        raise InputError(f"there is no run{whose} in {RESULTS}/; train one, or name its folder")
    return max(
        folders, key=lambda f: (checkpoint_in(f, (LAST, BEST)) or f / CONFIG).stat().st_mtime_ns
    )


def find_model(model: str | Path | None) -> Path:
    """The checkpoint that a run's folder, a file, or a config stands for."""
    path = Path(model or "")
    if path.is_file() and path.suffix.lower() not in (".yaml", ".yml"):
        return path
    if model and not path.exists() and (path.suffix == ".safetensors" or len(path.parts) > 1):
        raise InputError(f"{path} does not exist")
    is_run = model and path.is_dir() and (checkpoint_in(path) or str(model) not in recipe_names())
    folder = path if is_run else newest_run(model, trained=True)
    if not (checkpoint := checkpoint_in(folder)):
        raise InputError(f"{folder} holds no checkpoint")
    return checkpoint


def require_unused(folder: Path) -> None:
    """A run that died before its first checkpoint has nothing to lose."""
    if checkpoint_in(folder):
        raise InputError(f"{folder} already holds a run: add --resume, or choose another --output")
    if not source_of_run(folder):
        for name in (name for name in (CONFIG, LOG, METRICS, REPORT) if (folder / name).exists()):
            raise InputError(f"{folder / name} would be overwritten: choose another --output")


@contextlib.contextmanager
def claim(folder: Path | None, name: str) -> Iterator[Path]:
    """Holds the folder's lock. With none given, takes the first free one of NAME, NAME-2, ..."""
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
