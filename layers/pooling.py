"""Pooling, which at stride 1 is a maximum or mean filter."""

from typing import Literal

from pydantic import Field

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.base import Activated
from cudacnn.layers.builder import Builder
from cudacnn.layers.geometry import slide
from cudacnn.layers.options import Idle, Margins, Sizes, idle


class Pooling(Activated):
    """The maximum, average, minimum or sum of each window."""

    mode: Literal["max", "average", "min", "sum"] = "max"
    size: Sizes = 2
    stride: Sizes | None = None
    padding: Margins | Literal["same", "valid", "end"] = 0
    dilation: Sizes = 1
    ceil: bool = False
    whole: bool = Field(False, alias="global")

    def idle_keys(self) -> dict[str, Idle]:
        window = "size", "stride", "padding", "dilation", "ceil"
        return super().idle_keys() | idle(
            self.whole, "when the pooling is global", *window, by="global"
        )

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        size = x.shape[1:4] if self.whole else self.size
        window, grid = slide(x, size, self.stride or size, self.padding, self.dilation, self.ceil)
        return self.activate(net, net.pool(x, ops.Pooling(self.mode, window), grid))
