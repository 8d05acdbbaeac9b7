"""What a layer is, and the options that several families share."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from cudacnn.kernels.ops import FunctionName
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import initializers
from cudacnn.layers.builder import Builder
from cudacnn.layers.options import Idle, NonNegative, OptionError, Options, Positive, Tuning, idle
from cudacnn.layers.parameters import Initializer, Kind, Parameter, Shape

ActivationName = Literal[FunctionName, "prelu"]
RECTIFIERS = ("relu", "leaky_relu", "prelu", "gelu", "silu", "hard_swish")

LAYER_TYPES: dict[str, type["Layer"]] = {}


class Layer(Options):
    """A subclass that defines `lower` is a layer type, known by its class name."""

    MANY_INPUTS: ClassVar[bool] = False
    name: str
    inputs: list[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "lower" in vars(cls):
            LAYER_TYPES[cls.__name__] = cls

    def resolved(self) -> dict[str, Any]:
        return {"name": self.name, "type": type(self).__name__} | super().resolved()

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        """Records the forward pass and returns its output. A wrong shape raises ValueError."""
        raise NotImplementedError

    def vector(self, role: str, kind: Kind, shape: Shape, initialize: Initializer) -> Parameter:
        """A parameter with a value for each channel, or for each channel and position."""
        tuning = self if isinstance(self, Tuning) else Tuning()
        factors = shape[0], math.prod(shape[1:]), 1, 1
        count = 0 if kind == "statistic" else math.prod(shape)
        name = f"{self.name}.{role}"
        return Parameter(name, self.name, kind, shape, factors, initialize, tuning, count)


class Activated(Layer):
    activation: ActivationName = "identity"
    slope: NonNegative = 0.1
    limits: list[float] = [0.0, 1.0]  # noqa: RUF012 (pydantic copies it)

    def idle_keys(self) -> dict[str, Idle]:
        has_slope = self.activation in ("leaky_relu", "prelu")
        return (
            super().idle_keys()
            | idle(not has_slope, "without leaky_relu or prelu", "slope", by="activation function")
            | idle(self.activation != "clamp", "without clamp", "limits", by="activation function")
        )

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if len(self.limits) != 2 or self.limits[0] >= self.limits[1]:
            raise OptionError("limits", "`limits` must be [lowest, highest]")
        return self

    def activate(self, net: Builder, x: Tensor) -> Tensor:
        match self.activation:
            case "leaky_relu":
                return net.apply(x, "leaky_relu", self.slope)
            case "clamp":
                return net.apply(x, "clamp", *self.limits)
            case "prelu":
                slope = self.vector("slope", "bias", (x.channels,), initializers.filled(self.slope))
                positive = net.apply(x, "relu")
                negative = net.merge(x, positive, weights=(1, -1))
                return net.pointwise(negative, scale=net.declare(slope), addend=positive)
        return net.apply(x, self.activation)


class Weighted(Layer, Tuning):
    """A layer with filters and a bias."""

    CONVOLVES: ClassVar[bool] = False
    init: initializers.Scheme = "auto"
    init_scale: Positive | None = None
    bias: bool = True
    bias_init: float = 0.0

    def idle_keys(self) -> dict[str, Idle]:
        return super().idle_keys() | idle(not self.bias, "without a bias", "bias_init", by="bias")

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        if self.init in ("identity", "whiten") and not self.CONVOLVES:
            raise OptionError("init", f"`init: {self.init}` is only for Conv, ConvCFM and NIN")
        return self

    def weight(
        self, shape: Shape, factors: Shape, role: str = "weight", inputs: int = 0
    ) -> Parameter:
        """`inputs` counts the channels that each output reads, if connections are sparse."""
        outputs, positions, all_inputs, taps = factors
        fan_in = (inputs or all_inputs) * taps
        gain = math.sqrt(2) if getattr(self, "activation", "") in RECTIFIERS else 1
        initialize = initializers.drawn(self.init, self.init_scale, gain, (fan_in, outputs * taps))
        name, count = f"{self.name}.{role}", outputs * positions * fan_in
        return Parameter(
            name, self.name, "weight", shape, factors, initialize, self, count, positions == 1
        )

    def declare_bias(self, net: Builder, shape: Shape, role: str = "bias") -> Tensor | None:
        initialize = initializers.filled(self.bias_init)
        return net.declare(self.vector(role, "bias", shape, initialize)) if self.bias else None
