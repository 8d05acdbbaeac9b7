"""Turns the Python values that `cudacnn.train` takes into a config and its data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from cudacnn.api.arrays import Images, Labels, saved
from cudacnn.config import Config, load_config, parse_config
from cudacnn.config.files import PATH_KEYS
from cudacnn.errors import InputError
from cudacnn.runs.folders import RESULTS
from cudacnn.training import launch
from cudacnn.training.resuming import find_resumption

Settings = Mapping[str, object]
SECTIONS = ("data", "augment", "train", "vote")


def train(
    config: str | Path | Settings | None,
    overrides: Sequence[str | Settings],
    images: "Images | None",
    labels: "Labels | None",
    output: str | Path | None,
    resume: bool | str | Path,
    device: str,
) -> Path:
    texts = [text for override in overrides for text in _as_texts(override)]
    folder = Path(output) if output else None
    given = Path(resume) if isinstance(resume, str | Path) else None

    def launched(texts: Sequence[str]) -> Path:
        if resume:
            named = None if config is None else str(config)
            wanted = _config(config, texts) if isinstance(config, Mapping) else named
            return launch.resume(find_resumption(wanted, texts, given, folder), device)
        if config is None:
            raise InputError("name a config or a recipe, or a run to go on with as resume=")
        return launch.start(_config(config, texts), folder, device)

    if images is None and labels is None:
        return launched(texts)
    # The images are saved, so that the run can be resumed and tested like any other.
    with saved(images, labels, (folder or RESULTS).absolute()) as path:
        return launched([*texts, f"data.path={path}"])


def _config(config: str | Path | Settings, overrides: Sequence[str]) -> Config:
    if isinstance(config, Mapping):
        return parse_config(_as_yaml(config), overrides=overrides)
    return load_config(config, overrides)


def _as_texts(override: str | Settings) -> Iterator[str]:
    """Spells an override as KEY=VALUE arguments. A section's dict sets only its own keys."""
    if isinstance(override, str):
        yield override
        return
    if not isinstance(override, Mapping):
        kind = type(override).__name__
        raise InputError(f"an override is a KEY=VALUE string or a dict, not `{kind}`")
    for key, value in override.items():
        if key in SECTIONS and isinstance(value, Mapping):
            yield from _as_texts({f"{key}.{inner}": each for inner, each in value.items()})
        elif key in PATH_KEYS and isinstance(value, str | Path):
            yield f"{key}={value}"
        else:
            yield f"{key}={_as_yaml(value)}"


def _as_yaml(value: object) -> str:
    """JSON, with NumPy's numbers and arrays as Python's, and paths as text."""

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray) and value.ndim > 2:
            raise InputError("a config cannot hold images; pass them as images= and labels=")
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(value, default=plain, ensure_ascii=False)
