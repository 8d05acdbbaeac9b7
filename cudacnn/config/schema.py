"""The sections of a config, other than `data` and the layers."""

import functools
import itertools
import os
import re
from typing import Annotated, Any, Literal, Self

import yaml
from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import Field, model_validator

from cudacnn.config.document import REAL
from cudacnn.data.options import DataOptions
from cudacnn.errors import InputError
from cudacnn.layers import Layer, NetworkError
from cudacnn.layers.options import (
    Count,
    Fraction,
    Idle,
    Margin,
    Margins,
    NonNegative,
    Optimizer,
    OptionError,
    Options,
    Positive,
    Share,
    Tuning,
    described,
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
    """Until the fraction `stop` of the run, inputs shrink to a shorter side or by a factor."""

    size: Count | Annotated[float, Field(gt=0, lt=1)]
    stop: Annotated[float, Field(gt=0, le=1)]


class AugmentOptions(Options):
    crop: Margins = described(
        0, "Cuts this many pixels from each axis, at a random offset, so 8 turns 32 pixels into 24."
    )
    shift: Margin = described(0, "Moves the image by up to this many whole pixels.")
    resized_crop: Annotated[float, Field(gt=0, le=1)] | None = described(
        None,
        "Takes a random box with at least this share of the area and an aspect ratio from 3:4 to "
        "4:3, and resizes it to the input's size.",
    )
    flip: bool | Literal["alternating"] = described(
        False, "`true` mirrors a random half of the images."
    )
    flip_axes: Annotated[list[Literal["depth", "height", "width"]], Field(min_length=1)] = (
        described(["width"], "The axes to mirror.")
    )
    scale: Share = described(0.0, "Stretches or shrinks each axis by up to this fraction.")
    rotate: Annotated[float, Field(ge=0, le=180)] = described(
        0.0, "Rotates by up to this many degrees."
    )
    elastic: Annotated[float, Field(ge=0, le=1000)] = described(0.0, "Elastic distortion.")
    fill: Literal["reflect", "edge", "black"] = described(
        "reflect", "What lies past the image's edge: `reflect` (the default), `edge` or `black`."
    )
    brightness: Fraction = described(0.0, "Multiplies it by a factor within 1 ± this.")
    contrast: Fraction = described(0.0, "Multiplies it by a factor within 1 ± this.")
    saturation: Fraction = described(0.0, "Multiplies it by a factor within 1 ± this.")
    hue: Annotated[float, Field(ge=0, le=0.5)] = described(
        0.0, "Rotates the hue by up to this share of the colour wheel."
    )
    randaugment: RandAugment | None = described(None, "RandAugment, with the usual 14 operations.")
    cutout: Margin = described(0, "Blanks a square with this side, centred anywhere in the image.")
    mixup: NonNegative = described(0.0, "The alpha of the method's beta distribution.")
    cutmix: NonNegative = described(0.0, "The alpha of the method's beta distribution.")
    noise: NonNegative = described(
        0.0, "Adds uniform noise of up to this size, in normalised units."
    )
    sizes: list[SizeStage] = described(
        [], "Trains the start of a run on smaller images, by progressive resizing."
    )

    def idle_keys(self) -> dict[str, Idle]:
        return idle(not self.flip, "without `flip`", "flip_axes", by="flip")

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

    match: str | list[str] = described(
        "*",
        "Selects by patterns for the name of a layer or a parameter, such as `fc` or `fc.weight`.",
    )
    part: Part | Annotated[list[Part], Field(min_length=1)] | None = described(
        None, "Selects one part of the network, or a list of parts."
    )
    kind: Kind | None = described(
        None, "Selects by kind: `weight`, `bias`, or batch norm's `scale` or running `statistic`."
    )
    start: Share | None = described(None, "A share of the run.")
    stop: Fraction | None = described(None, "A share of the run.")

    def idle_keys(self) -> dict[str, Idle]:
        return super().idle_keys() | idle(
            self.frozen, "on frozen parameters", "start", "stop", by="frozen"
        )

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
    epochs: Count | None = described(None, "The number of passes over the training images.")
    min_steps: Margin = described(
        0,
        "Use this in place of `epochs` to train for at least this many steps, and at least five "
        "epochs.",
    )
    batch_size: Count = described(128, "The images in a step, over all ranks.")
    accumulate: Annotated[int, Field(ge=1, le=4096)] = described(
        1, "Computes each batch in this many passes, to save memory."
    )
    optimizer: Optimizer = described("sgd", "The optimiser.")
    lr: NonNegative | None = described(None, "The peak learning rate.")
    momentum: Share = described(0.9, "The momentum, which for `adamw` is its first beta.")
    beta2: Share = described(0.999, "The second beta of `adamw`.")
    muon: Muon = described(
        Muon(), "Muon's number of Newton-Schulz iterations, and how often it rescales the weights."
    )
    weight_decay: NonNegative = described(0.0, "Decays weights, but not biases or batch norm.")
    schedule: (
        Literal["cosine", "linear", "constant"] | Annotated[list[Stage], Field(min_length=1)]
    ) = described("cosine", "`cosine` and `linear` fall to zero, and `constant` stays at `lr`.")
    warmup: Share = described(
        0.0, "The share of the run over which the learning rate rises from zero."
    )
    groups: list[Group] = described([], "Settings for some of the parameters.")
    label_smoothing: Share = described(
        0.0, "The share of each label that is spread over all classes."
    )
    clip: Positive | None = described(None, "Clips the norm of the whole gradient to this.")
    average: Share = described(
        0.0, "The decay of an exponential moving average (EMA) of the weights, such as 0.999."
    )
    class_weights: Literal["none", "balanced"] | dict[str, NonNegative] = described(
        "none", "Weights each class's loss, as `balanced` or `{name: weight}`."
    )
    sampling: Literal["uniform", "balanced"] = described(
        "uniform",
        "`balanced` draws each class equally often, by repeating the images of rare classes.",
    )
    weights: str | None = described(
        None,
        "Starts from the weights of a run, a safetensors file, or a model on the Hugging Face hub.",
    )
    teacher: str | None = described(None, "A model whose answers this one learns, by distillation.")
    freeze: Literal["none", "early", "trunk", "auto"] = described(
        "none", "`trunk` freezes all but the head, and `early` freezes only the early part."
    )
    probe: bool = described(
        False,
        "First fits a new head exactly on the frozen features, and scores it out of fold (linear "
        "probing).",
    )
    cache_features: bool = described(True, "Computes frozen layers only once for each image.")
    metric: Metric = described(
        "accuracy",
        "The validation score that picks the best checkpoint: `accuracy`, `balanced_accuracy`, "
        "`f1` (the mean over classes) or `loss`.",
    )
    patience: Count | None = described(
        None, "Stops after this many epochs without a better `metric`."
    )
    save_every: Positive = described(300.0, "The seconds between checkpoints within an epoch.")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = described("auto", "The number format.")
    hopper: bool = described(True, "`false` runs an H100 or H200 on the slower `mma` kernels.")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = described(
        0, "Seeds the initial weights, the order of the images, augmentation and dropout."
    )

    def idle_keys(self) -> dict[str, Idle]:
        has_stages = isinstance(self.schedule, list)
        lacks_wgmma = self.precision in ("fp16", "fp32")
        balances_twice = self.class_weights == self.sampling == "balanced"
        return (
            idle(has_stages, "beside stages, which have their own rates", "lr", by="schedule")
            | idle(balances_twice, "beside `sampling: balanced`", "class_weights", by="sampling")
            | idle(self.optimizer == "sdca", "with sdca", "momentum", by="optimizer")
            | idle(self.metric == "last", "while the `metric` is last", "patience", by="metric")
            | idle(lacks_wgmma, f"in {self.precision}", "hopper", by="precision")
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
    mode: VoteMode = described(
        "soft", "`soft` averages the probabilities, and `logits` averages the logits."
    )
    every: Margin = described(
        0, "During training, also scores the validation split by voting, once in this many epochs."
    )
    below: Annotated[float, Field(gt=0, le=1)] = described(
        1.0, "Votes only on the images whose top probability is below this."
    )
    views: (
        Annotated[list[View], Field(min_length=1, max_length=1000)] | Literal["combinations"] | None
    ) = described(None, "The views to vote with.")


class Sections(Options):
    data: DataOptions = described(..., "Where the images are, and how they are split.")
    augment: AugmentOptions = described(AugmentOptions(), "Data augmentation.")
    train: TrainOptions = described(
        TrainOptions(), "The optimiser, the schedule and the starting weights."
    )
    vote: VoteOptions = described(VoteOptions(), "Test-time augmentation and ensembles.")
    calibrate: bool = described(
        True, "`false` leaves the model uncalibrated, and unable to flag unknown images."
    )
    report: bool = described(True, "`false` leaves out `report.html`.")
    tensorboard: bool = described(
        False, "`true` logs each epoch to the run's `tensorboard/` folder."
    )


class Override(Struct, frozen=True):
    """A KEY=VALUE of the command line, and what the file said there at the time."""

    key: str
    text: str
    replaced: Any = None


class Config(Struct, frozen=True, dict=True):
    name: str
    source: str  # the file's absolute path, or the recipe's name
    data: DataOptions
    layers: list[Layer]
    augment: AugmentOptions
    train: TrainOptions
    vote: VoteOptions
    calibrate: bool
    report: bool
    tensorboard: bool
    overrides: list[Override] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)  # by dotted key

    def idle_keys(self) -> dict[str, Idle]:
        """Keys that another section makes ineffective. Stating a default is always allowed."""
        train, augment, usual = self.train, self.augment, TrainOptions()
        tuned = [each for each in (*train.groups, *self.layers) if isinstance(each, Tuning)]
        optimizers = {train.optimizer, *(each.optimizer for each in tuned)}
        choosers = "train.optimizer train.groups network"
        warps = "shift", "scale", "rotate", "elastic", "resized_crop", "randaugment"
        movers = " ".join(["vote.views", *(f"augment.{warp}" for warp in warps)])
        passes_edge = any(getattr(augment, w) for w in warps) or isinstance(self.vote.views, list)
        no_edge = "when no view passes the image's edge"
        without_adamw = train.beta2 != usual.beta2 and "adamw" not in optimizers
        without_muon = train.muon.resolved() != usual.muon.resolved() and "muon" not in optimizers
        nothing_to_fill = augment.fill != AugmentOptions().fill and not passes_edge
        with_folds = "with `folds`: each keeps its last epoch, so that its score is not flattered"
        untaught = self.data.unlabelled and not train.teacher
        stops_folds = self.data.cross_validates and train.patience
        ranks_folds = self.data.cross_validates and train.metric not in (usual.metric, "last")
        has_two_lengths = train.min_steps and train.epochs
        return (
            idle(stops_folds, with_folds, "train.patience", by="data.folds data.fold")
            | idle(ranks_folds, with_folds, "train.metric", by="data.folds data.fold")
            | idle(untaught, "without `train.teacher`", "data.unlabelled", by="train.teacher")
            | idle(without_adamw, "without the optimizer adamw", "train.beta2", by=choosers)
            | idle(without_muon, "without the optimizer muon", "train.muon", by=choosers)
            | idle(has_two_lengths, "beside `epochs`", "train.min_steps", by="train.epochs")
            | idle(nothing_to_fill, no_edge, "augment.fill", by=movers)
        )

    def with_default(self, key: str) -> Self:
        """A copy in which a dotted key of a section, such as `train.beta2`, has its default."""
        name, _, key = key.partition(".")
        section = getattr(self, name)
        default = type(section).model_fields[key].default
        return replace(self, **{name: section.model_copy(update={key: default})})

    def resolved(self) -> dict[str, Any]:
        return {
            "data": self.data.resolved(),
            "network": [layer.resolved() for layer in self.layers],
            "augment": self.augment.resolved(),
            "train": self.train.resolved(),
            "vote": self.vote.resolved(),
            "calibrate": self.calibrate,
            "report": self.report,
            "tensorboard": self.tensorboard,
        }

    def to_yaml(self) -> str:
        return self._yaml

    @functools.cached_property
    def _yaml(self) -> str:
        return yaml.dump(
            self.resolved(),
            Dumper=_Dumper,
            sort_keys=False,
            default_flow_style=None,
            allow_unicode=True,
        )

    def error(self, key: str, problem: str) -> InputError:
        """An error at the key's file and line, for a fault that only the data or network shows."""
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
        """Writes a path whose bytes are not UTF-8 as !!binary, which is YAML's only way."""
        if re.search("[\udc80-\udcff]", text):
            return self.represent_binary(os.fsencode(text))
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(f"{REAL.pattern}$"), list("-+.0123456789")
)
