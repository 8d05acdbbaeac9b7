"""The `data:` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from cudacnn.data.dataset import Fit
from cudacnn.data.limits import MAX_SIDE
from cudacnn.layers.options import Options, Share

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
    path: str | None = None
    layout: str = "auto"  # or plain, a pattern of folders, or the axes of an array
    images: str | None = None
    columns: Columns | None = None
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    fit: Fit | Literal["auto"] = "auto"
    channels: int | None = None
    validation: Share = 0.1
    test: Share = 0.1
    seed: int = Field(default=0, ge=0, lt=2**63)
    normalize: Normalize | None = None
    classes: list[str] | None = None
    stream: bool | None = None

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int | None) -> int | None:
        if channels not in (None, 1, 3):
            raise ValueError("must be 1 (grey) or 3 (colour)")
        return channels

    @property
    def height_width(self) -> tuple[int, int] | None:
        if isinstance(self.size, list):
            return self.size[0], self.size[1]
        return None if self.size is None else (self.size, self.size)
