"""The `data:` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, field_validator, model_validator

from cudacnn.data.dataset import Fit
from cudacnn.data.limits import MAX_SIDE
from cudacnn.data.samples import class_name
from cudacnn.layers.options import Idle, OptionError, Options, Share, described, idle

MAX_FOLDS = 100
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Name = Annotated[str, AfterValidator(class_name)]  # normalised like the names that it must match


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
        """The roles that were given. A null is kept, since it turns detection off for its role."""
        return self.model_dump(exclude_unset=True)


class SplitNames(Options):
    """The folders, tables or cells that stand for each split, beside the usual words."""

    train: Name | list[Name] | None = None
    validation: Name | list[Name] | None = None
    test: Name | list[Name] | None = None

    def resolved(self) -> dict[str, list[str]]:
        given = self.model_dump(exclude_none=True)
        return {split: [each] if isinstance(each, str) else each for split, each in given.items()}


class DataOptions(Options):
    dataset: Literal["quickstart", "mnist", "fashion-mnist", "cifar10", "cifar100"] | None = (
        described(None, "`quickstart` is 6,000 Fashion-MNIST images that come with cudacnn.")
    )
    path: str | Annotated[list[str], Field(min_length=1)] | None = described(
        None, "A folder or a file in one of the layouts, or a list of folders."
    )
    unlabelled: str | None = described(
        None, "A folder of photos without labels, for `train.teacher` to label."
    )
    layout: str = described(
        "auto", "Says which level of folders is the class, or names an array's axes."
    )
    skip: list[Name] | None = described(None, "Labels and folders whose images are left out.")
    keep: list[Name] | None = described(None, "Labels and folders that are classes, such as `NA`.")
    splits: SplitNames | None = described(None, "Other names for `train`, `validation` and `test`.")
    images: str | None = described(None, "The folder that a table's paths start from.")
    columns: Columns | None = described(
        None, "Names a table's `path`, `label`, `group`, `split` and `weight` columns."
    )
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = described(
        None, "The size to resize to, as `224` or `[height, width]`."
    )
    fit: Fit | Literal["auto"] = described(
        "auto",
        "How an image of another aspect ratio reaches `size`: `crop` its centre, `pad` it with "
        "zeros, or `stretch` it.",
    )
    channels: int | None = described(None, "`1` for grey or `3` for colour.")
    validation: Share = described(
        0.1,
        "The share of the remaining images to hold out for validation, if the data has no "
        "validation split.",
    )
    test: Share = described(
        0.1, "The share of the images to hold out for testing, if the data has no test split."
    )
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = described(
        None, "Cross-validates with this many folds, from 2 to 100, in place of `validation`."
    )
    fold: Annotated[int, Field(ge=1)] | None = described(
        None, "With `folds`, trains only the run that validates on this fold, counting from 1."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = described(
        0, "Seeds the choice of held-out images."
    )
    normalize: Normalize | None = described(
        None,
        "`{mean: ..., std: ...}`, each one number or one for each channel, in units where white "
        "is 1.",
    )
    classes: list[str] | None = described(None, "Names for integer labels.")
    multilabel: bool = described(False, "`true` lets an image have any number of labels.")
    near_copies: bool = described(True, "`false` turns the search for near-copies off.")
    stream: bool | None = described(
        None, "`true` streams batches to the device, and `false` keeps the whole data set there."
    )

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, channels: int | None) -> int | None:
        if channels not in (None, 1, 3):
            raise ValueError("must be 1 (grey) or 3 (colour)")
        return channels

    def idle_keys(self) -> dict[str, Idle]:
        beside_folds = "beside `folds`, which take turns as the validation split"
        fold = idle(not self.folds, "without `folds`", "fold", by="folds")
        return fold | idle(self.folds and self.validation, beside_folds, "validation", by="folds")

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold and self.folds and self.fold > self.folds:
            raise OptionError("fold", f"`fold` must be from 1 to {self.folds}")
        return self

    def resolved(self) -> dict[str, Any]:
        """The values in effect. `multilabel` is left out unless given: false answers a question."""
        is_given = "multilabel" in self.model_fields_set
        return {k: v for k, v in super().resolved().items() if is_given or k != "multilabel"}

    def split_called(self, name: str) -> str:
        """The split that `splits` gives this name, or else the name."""
        named = self.splits.resolved() if self.splits else {}
        return next((split for split, names in named.items() if class_name(name) in names), name)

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
