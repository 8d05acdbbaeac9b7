"""The `data:` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from cudacnn.data.dataset import Fit
from cudacnn.data.limits import MAX_SIDE
from cudacnn.layers.options import OptionError, Options, Share, idle

MAX_FOLDS = 100
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class Normalize(Options):
    """In units where white is 1: one number, or one for each channel."""

    mean: float | list[float]
    std: PositiveFloat | list[PositiveFloat]


class Columns(Options):
    """A table's columns, by heading or by number from 1. Those not given are detected."""

    path: str | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None
    weight: str | None = None

    def resolved(self) -> dict[str, str | None]:
        """An explicit null is kept, since it turns detection off for that column."""
        return self.model_dump(exclude_unset=True)


class DataOptions(Options):
    dataset: Literal["quickstart", "mnist", "fashion-mnist", "cifar10", "cifar100"] | None = None
    path: str | Annotated[list[str], Field(min_length=1)] | None = None
    unlabelled: str | None = None
    layout: str = "auto"  # or plain, a pattern of folders, or the axes of an array
    images: str | None = None
    columns: Columns | None = None
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    fit: Fit | Literal["auto"] = "auto"
    channels: int | None = None
    validation: Share = 0.1
    test: Share = 0.1
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    fold: Annotated[int, Field(ge=1)] | None = None  # the one that this run validates on
    seed: int = Field(default=0, ge=0, lt=2**63)
    normalize: Normalize | None = None
    classes: list[str] | None = None
    multilabel: bool = False
    near_copies: bool = True
    stream: bool | None = None

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int | None) -> int | None:
        if channels not in (None, 1, 3):
            raise ValueError("must be 1 (grey) or 3 (colour)")
        return channels

    def idle_keys(self) -> dict[str, str]:
        beside_folds = "beside `folds`, which take turns as the validation split"
        return idle(self.folds and self.validation, beside_folds, "validation") | idle(
            not self.folds, "without `folds`", "fold"
        )

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold and self.folds and self.fold > self.folds:
            raise OptionError("fold", f"`fold` must be from 1 to {self.folds}")
        return self

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def cross_validates(self) -> bool:
        """Whether it asks for a run on every fold. Its data then loads as the first fold's."""
        return bool(self.folds and not self.fold)

    @property
    def height_width(self) -> tuple[int, int] | None:
        if isinstance(self.size, list):
            return self.size[0], self.size[1]
        return None if self.size is None else (self.size, self.size)
