"""The base class of every section of a config, and the types of its values."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

LARGEST = 1 << 24  # the limit on any count or length; total memory is checked separately

Count = Annotated[int, Field(ge=1, le=LARGEST)]
Margin = Annotated[int, Field(ge=0, le=LARGEST)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]

# One number for every axis, [height, width], or [depth, height, width].
Sizes = Count | Annotated[list[Count], Field(min_length=2, max_length=3)]
Margins = Margin | Annotated[list[Margin], Field(min_length=2, max_length=3)]

Optimizer = Literal["sgd", "nesterov", "adamw", "muon", "normalized", "sdca"]


class OptionError(ValueError):
    """An error in a combination of keys. The message points to the line of `key`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class Idle(NamedTuple):
    """Why a key has no effect: in words, and as the keys whose values cause that."""

    reason: str
    causes: list[str]


class IdleOption(OptionError):
    def __init__(self, key: str, why: Idle) -> None:
        super().__init__(key, f"`{key}` has no effect {why.reason}")
        self.causes = why.causes


class Options(BaseModel):
    """Refuses keys that are unknown or have no effect, and coerces no type: `true` is not 1."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )

    def idle_keys(self) -> dict[str, Idle]:
        """The keys that would do nothing, given the others, each with the reason."""
        return {}

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for key, why in self.idle_keys().items():
            if key in self.model_fields_set and getattr(self, key) is not None:
                raise IdleOption(key, why)
        return self

    def resolved(self) -> dict[str, Any]:
        """Every value in effect, with defaults, so that a later release reads the same config."""
        idle = self.idle_keys()
        return {
            field.alias or key: _plain(getattr(self, key))
            for key, field in type(self).model_fields.items()
            if key not in idle and getattr(self, key) is not None
        }


def idle(condition: object, reason: str, *keys: str, by: str) -> dict[str, Idle]:
    """`by` names the keys that the condition reads, with spaces between them."""
    return dict.fromkeys(keys, Idle(reason, by.split())) if condition else {}


def described(default: Any, description: str) -> Any:
    """A key's default, and what editors show of it. The manual's row for it starts the same."""
    return Field(default, description=description)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.resolved() if isinstance(value, Options) else value


REPLACES = "Replaces the value in `train`."


class Tuning(Options):
    """Optimiser settings that override the `train` section for some parameters."""

    optimizer: Literal["sgd", "nesterov", "adamw", "muon"] | None = described(None, REPLACES)
    lr: NonNegative | None = described(None, REPLACES)
    lr_scale: NonNegative | None = described(None, "Multiplies the learning rate.")
    momentum: Share | None = described(None, REPLACES)
    weight_decay: NonNegative | None = described(None, REPLACES)
    frozen: bool | None = described(None, "`true` keeps the parameters as they are.")

    def idle_keys(self) -> dict[str, Idle]:
        learning = "optimizer", "lr", "lr_scale", "momentum", "weight_decay"
        return idle(self.frozen, "on frozen parameters", *learning, by="frozen")
