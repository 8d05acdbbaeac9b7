"""Trains image classifiers from a YAML file.

run = cudacnn.train("quickstart", "train.epochs=5")
cudacnn.load(run).predict(["shirt.png"])
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cudacnn.inference.model import Model

__all__ = ["load", "train"]
__version__ = "0.1.0"


def train(
    config: str | Path | Mapping[str, Any],
    *overrides: str,
    output: str | Path | None = None,
    device: str = "auto",
) -> Path:
    """Trains from a file, a recipe's name or a dict, and returns the run's folder."""
    import json

    from cudacnn.config import load_config, parse_config
    from cudacnn.training.session import start

    if isinstance(config, Mapping):
        text = json.dumps(config, default=_plain, ensure_ascii=False)
        return start(parse_config(text, overrides=overrides), output, device)
    return start(load_config(config, overrides), output, device)


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's, and paths as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def load(model: str | Path | None = None, device: str = "auto") -> "Model":
    """Opens a run's folder, a checkpoint, or a config's newest run; by default the newest run."""
    from cudacnn.inference.model import Model

    return Model.open(model, device)
