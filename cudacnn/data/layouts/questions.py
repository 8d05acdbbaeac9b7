"""Asks the user, where the data can be read in more than one way."""

import math
import re
from collections.abc import Mapping

import yaml

from cudacnn.errors import InputError
from cudacnn.system.shell import command_line


class Question(InputError):
    """An error that lists the keys that would settle it. Each choice is a line from `choice`."""

    def __init__(self, problem: str, *choices: str) -> None:
        super().__init__(f"{problem}. Choose by adding a key:" + "".join(dict.fromkeys(choices)))


def choice(key: str, value: object, result: str) -> str:
    """A line of a question: the key of `data` to type, and what it gives."""
    if not isinstance(value, str):
        value = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, width=math.inf)
        value = re.sub(r"'(-?\d+)'", r"\1", value.strip())  # a config reads these as text too
    return f"\n  {command_line(f'data.{key}={value}')} gives {result}"


def splits_choice(sizes: Mapping[str, int]) -> str:
    """Offers two or three names as the splits: the largest to train on, and the next to test."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    splits = dict(zip(("train", "test", "validation"), names, strict=False))
    return choice("splits", splits, "those as the splits") if len(names) in (2, 3) else ""
