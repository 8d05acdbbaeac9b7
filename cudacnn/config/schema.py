"""The sections of a config, other than `data` and the layers."""

import itertools
import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, model_validator

from cudacnn.config.document import REAL
from cudacnn.data.options import DataOptions
from cudacnn.errors import InputError
from cudacnn.layers import Layer, NetworkError
from cudacnn.layers.options import (
    Count,
    Fraction,
    Margin,
    Margins,
    NonNegative,
    Optimizer,
    OptionError,
    Options,
    Positive,
    Share,
    Tuning,
    idle,
)
from cudacnn.layers.parameters import Kind

Metric = Literal["accuracy", "balanced_accuracy", "f1", "loss", "last"]
Part = Literal["early", "late", "head"]
VoteMode = Literal["soft", "logits", "hard"]
TWO = Field(min_length=2, max_length=2)
Stretch = Annotated[float, Field(gt=-1)]


class RandAugment(Options):
    operations: Annotated[int, Field(ge=1, le=8)] = 2
    magnitude: Annotated[float, Field(gt=0, le=30)] = 9


class SizeStage(Options):
    """Until the fraction `stop` of the run, inputs shrink so that their shorter side is `size`."""

    size: Count
    stop: Annotated[float, Field(gt=0, le=1)]


class AugmentOptions(Options):
    crop: Margins = 0
    shift: Margin = 0
    resized_crop: Annotated[float, Field(gt=0, le=1)] | None = None
    flip: bool | Literal["alternating"] = False
    flip_axes: Annotated[list[Literal["depth", "height", "width"]], Field(min_length=1)] = ["width"]  # noqa: RUF012
    scale: Share = 0.0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    elastic: Annotated[float, Field(ge=0, le=1000)] = 0.0
    fill: Literal["reflect", "edge", "black"] = "reflect"
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    saturation: Fraction = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    randaugment: RandAugment | None = None
    cutout: Margin = 0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    noise: NonNegative = 0.0
    sizes: list[SizeStage] = []  # noqa: RUF012

    def idle_keys(self) -> dict[str, str]:
        return idle(not self.flip, "without `flip`", "flip_axes")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if any(a.stop >= b.stop for a, b in itertools.pairwise(self.sizes)):
            raise OptionError("sizes", "each of the `sizes` must `stop` after the one before it")
        return self

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


class Stage(Options):
    lr: NonNegative
    momentum: Share | None = None
    epochs: Count


class Group(Tuning):
    """Parameters chosen by name, part and kind. `start` and `stop` are shares of the run."""

    match: str | list[str] = "*"
    part: Part | Annotated[list[Part], Field(min_length=1)] | None = None
    kind: Kind | None = None
    start: Share | None = None
    stop: Fraction | None = None

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle(self.frozen, "on frozen parameters", "start", "stop")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if not self.model_fields_set - {"match", "part", "kind"}:
            raise ValueError("this group sets nothing, such as `lr_scale` or `frozen`")
        if self.stop is not None and self.stop <= (self.start or 0):
            raise OptionError("stop", "`stop` must come after `start`")
        return self


class Muon(Options):
    iterations: Annotated[int, Field(ge=1, le=20)] = 5
    renormalize: bool | Count | Annotated[list[Count], TWO] = False


class TrainOptions(Options):
    epochs: Count | None = None
    min_steps: Margin = 0
    batch_size: Count = 128
    accumulate: Annotated[int, Field(ge=1, le=4096)] = 1
    optimizer: Optimizer = "sgd"
    lr: NonNegative | None = None
    momentum: Share = 0.9
    beta2: Share = 0.999
    muon: Muon = Muon()
    weight_decay: NonNegative = 0.0
    schedule: (
        Literal["cosine", "linear", "constant"] | Annotated[list[Stage], Field(min_length=1)]
    ) = "cosine"
    warmup: Share = 0.0
    groups: list[Group] = []  # noqa: RUF012 (pydantic copies it)
    label_smoothing: Share = 0.0
    clip: Positive | None = None
    average: Share = 0.0
    class_weights: Literal["none", "balanced"] | dict[str, NonNegative] = "none"
    sampling: Literal["uniform", "balanced"] = "uniform"
    weights: str | None = None
    teacher: str | None = None
    freeze: Literal["none", "early", "trunk", "auto"] = "none"
    cache_features: bool = True
    metric: Metric = "accuracy"
    patience: Count | None = None
    save_every: Positive = 300.0
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    hopper: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def idle_keys(self) -> dict[str, str]:
        return (
            idle(isinstance(self.schedule, list), "beside stages, which have their own rates", "lr")
            | idle(self.optimizer == "sdca", "with sdca", "momentum")
            | idle(self.metric == "last", "while the `metric` is last", "patience")
            | idle(self.precision in ("fp16", "fp32"), f"in {self.precision}", "hopper")
        )

    @model_validator(mode="after")
    def _check_sdca(self) -> Self:
        if self.optimizer == "sdca" and (not self.weight_decay or self.sampling != "uniform"):
            raise OptionError("optimizer", "`sdca` needs a `weight_decay` and uniform `sampling`")
        return self

    @property
    def base_rate(self) -> float:
        if isinstance(self.schedule, list):
            return max(stage.lr for stage in self.schedule)
        usual = 1e-3 if self.optimizer == "adamw" else 0.02
        return usual if self.lr is None else self.lr


class View(Options):
    shift: Annotated[list[float], TWO] = [0.0, 0.0]  # noqa: RUF012
    flip: bool = False
    scale: Stretch | Annotated[list[Stretch], TWO] = 0.0
    rotate: float = 0.0
    weight: Positive = 1.0


class VoteOptions(Options):
    mode: VoteMode = "soft"
    every: Margin = 0
    below: Annotated[float, Field(gt=0, le=1)] = 1.0
    views: (
        Annotated[list[View], Field(min_length=1, max_length=1000)] | Literal["combinations"] | None
    ) = None


class Sections(Options):
    data: DataOptions
    augment: AugmentOptions = AugmentOptions()
    train: TrainOptions = TrainOptions()
    vote: VoteOptions = VoteOptions()
    report: bool = True
    tensorboard: bool = False


class Override(Options):
    """A KEY=VALUE of the command line, and what the file said there at the time."""

    key: str
    text: str
    replaced: Any = None


@dataclass(frozen=True)
class Config:
    name: str
    source: str  # the file's absolute path, or the recipe's name
    data: DataOptions
    layers: list[Layer]
    augment: AugmentOptions
    train: TrainOptions
    vote: VoteOptions
    report: bool
    tensorboard: bool
    overrides: list[Override] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict, repr=False)  # by dotted key

    def idle_keys(self) -> dict[str, str]:
        """Keys that another section makes ineffective. Stating a default is always allowed."""
        train, augment, usual = self.train, self.augment, TrainOptions()
        tuned = [each for each in (*train.groups, *self.layers) if isinstance(each, Tuning)]
        optimizers = {train.optimizer, *(each.optimizer for each in tuned)}
        warps = augment.shift, augment.scale, augment.rotate, augment.elastic, augment.resized_crop
        passes_edge = any(warps) or augment.randaugment or isinstance(self.vote.views, list)
        without_adamw = train.beta2 != usual.beta2 and "adamw" not in optimizers
        without_muon = train.muon.resolved() != usual.muon.resolved() and "muon" not in optimizers
        nothing_to_fill = augment.fill != AugmentOptions().fill and not passes_edge
        with_folds = "with `folds`: each keeps its last epoch, so that its score is not flattered"
        chooses = train.metric not in (usual.metric, "last")
        return (
            idle(self.data.cross_validates and train.patience, with_folds, "train.patience")
            | idle(self.data.cross_validates and chooses, with_folds, "train.metric")
            | idle(without_adamw, "without the optimizer adamw", "train.beta2")
            | idle(without_muon, "without the optimizer muon", "train.muon")
            | idle(train.min_steps and train.epochs, "beside `epochs`", "train.min_steps")
            | idle(nothing_to_fill, "when no view passes the image's edge", "augment.fill")
        )

    def resolved(self) -> dict[str, Any]:
        return {
            "data": self.data.resolved(),
            "network": [layer.resolved() for layer in self.layers],
            "augment": self.augment.resolved(),
            "train": self.train.resolved(),
            "vote": self.vote.resolved(),
            "report": self.report,
            "tensorboard": self.tensorboard,
        }

    def to_yaml(self) -> str:
        return yaml.dump(
            self.resolved(),
            Dumper=_Dumper,
            sort_keys=False,
            default_flow_style=None,
            allow_unicode=True,
        )

    def error(self, key: str, problem: str) -> InputError:
        """For an error that is found only once the data or the network is known."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return InputError(f"{self.places.get(key, self.source)}: {problem}")

    def network_error(self, error: NetworkError) -> InputError:
        index = next(i for i, layer in enumerate(self.layers) if layer is error.layer)
        return self.error(f"network.{index}.{error.key}", str(error))


class _Dumper(yaml.CSafeDumper):
    """Writes no aliases, and quotes text that we would read as a number."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """YAML has no way but !!binary to spell a path whose bytes are not UTF-8."""
        if re.search("[\udc80-\udcff]", text):
            return self.represent_binary(os.fsencode(text))
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(f"{REAL.pattern}$"), list("-+.0123456789")
)
