"""What fprop and dgrad do with their accumulators, as the stages that epilogue.cuh runs."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.gemm.tiles import EpilogueCost
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Argument,
    Define,
    GpuTarget,
    stored_shape,
    stored_size,
)
from cudacnn.kernels.ops import IDENTITY, Conv, ConvInputGradient, Dropout, Function
from cudacnn.kernels.tensor import Tensor

# epilogue.cuh's Image
IMAGE = np.dtype([("divisors", "u8", 4), ("channels", "u4"), ("unpooled", "u4", 2)], align=True)
# The tensors of EPILOGUE_PARAMETERS that follow the image. Stages name their fields after these.
POINTERS = (
    "scale", "bias", "addend", "preactivation", "activated", "mask", "targets", "argmax",
    "norm_input", "norm_scale", "norm_shift", "mean", "inverse_std",
)  # fmt: skip


class Affine(Struct, frozen=True):
    """Multiplies by a scale and adds a bias, each by channel and each optional."""

    scale: Tensor | None = None
    bias: Tensor | None = None


class Add(Struct, frozen=True):
    """Adds a tensor that has the output's pixels, or every `stride`-th row and column of them."""

    addend: Tensor
    stride: int = 1


class MaxPool(Struct, frozen=True):
    """Keeps the maximum of each 2 x 2 window, and its index if there is an `argmax`."""

    argmax: Tensor | None


class Activate(Struct, frozen=True):
    """Applies the function and the dropout, and may save their input or a mask of their output."""

    preactivation: Tensor | None = None
    mask: Tensor | None = None


class Moments(Struct, frozen=True):
    """Sums the output and its square over the step's live images, for a batch norm."""

    step: Tensor


class DerivativeAtOutput(Struct, frozen=True):
    """Multiplies by the derivative of the function and dropout whose output was `activated`."""

    activated: Tensor


class DerivativeAtInput(Struct, frozen=True):
    """Multiplies by the derivative at the preactivation that fprop saved."""

    preactivation: Tensor


class DerivativeByMask(Struct, frozen=True):
    """Multiplies by a ReLU's derivative. `mask` has a bit for each output that was positive."""

    mask: Tensor


class DerivativeAfterNorm(Struct, frozen=True):
    """Multiplies by the derivative at the output of the batch norm that `NormSums` describes."""

    norm_scale: Tensor | None
    norm_shift: Tensor | None


class KeepLive(Struct, frozen=True):
    """Zeroes the images that only fill up a short batch."""

    step: Tensor


class NormSums(Struct, frozen=True):
    """Takes the two sums that the gradient of a batch norm needs."""

    norm_input: Tensor
    mean: Tensor
    inverse_std: Tensor


class Unpool(Struct, frozen=True):
    """Scatters each result to the `argmax` of its 2 x 2 window in `unpooled`, not to the output."""

    argmax: Tensor
    unpooled: Tensor


Derivative = DerivativeAtOutput | DerivativeAtInput | DerivativeByMask | DerivativeAfterNorm
Stage = Affine | Add | MaxPool | Activate | Moments | Derivative | KeepLive | NormSums | Unpool
LOADING_STAGES: tuple[type[Stage], ...] = (
    Add, DerivativeAtOutput, DerivativeAtInput, NormSums, Unpool,
)  # fmt: skip


class Epilogue(Struct, frozen=True):
    """The stages that lead from the accumulators to `output`, in order. Each is optional.

        fprop:  Affine, Add or MaxPool, Activate, Moments
        dgrad:  Affine, Add, a Derivative, KeepLive, NormSums or Unpool

    Only the implicit GEMMs can save a tensor, pool, unpool, or take `KeepLive` or `NormSums`.
    """

    output: Tensor
    function: Function
    dropout: Dropout | None
    stages: tuple[Stage, ...]

    @classmethod
    def of_fprop(cls, op: Conv) -> "Epilogue":
        last = op.consumer or op
        stages: list[Stage]
        if pool := op.consumer:
            stages = [Affine(op.scale or pool.scale, op.bias or pool.shift), MaxPool(pool.argmax)]
        else:
            stages = [Affine(op.scale, op.bias), *([Add(op.addend)] if op.addend else [])]
        stages.append(Activate(op.preactivation, op.mask))
        if last.statistics:
            stages.append(Moments(last.statistics.step))
        return cls(last.y, last.function, last.dropout, tuple(stages))

    @classmethod
    def of_dgrad(cls, op: ConvInputGradient) -> "Epilogue":
        """Before a batch norm, the output is the gradient of its result, and so any addend's."""
        consumer, output = op.consumer, op.dx
        activation = (consumer or op).activation
        through = op.through_statistics
        stages: list[Stage] = [Affine(bias=through.bias)] if through else []
        if op.addend:
            stages.append(Add(op.addend, op.addend_stride))
        if derivative := _derivative(op):
            stages.append(derivative)
        if through:
            stages.append(KeepLive(through.step))
        if consumer and (norm := consumer.batch_norm):
            norm_input = (consumer.unpooling and consumer.unpooling.pooled_x) or norm.x
            output = consumer.d_addend or output
            stages.append(NormSums(norm_input, norm.mean, norm.inverse_std))
        elif consumer:
            assert consumer.unpooling and consumer.unpooling.argmax and consumer.dx
            stages.append(Unpool(consumer.unpooling.argmax, consumer.dx))
        return cls(output, activation.function, activation.dropout, tuple(stages))

    def has(self, *kinds: type[Stage]) -> bool:
        return any(isinstance(stage, kinds) for stage in self.stages)

    def tensor(self, name: str) -> Tensor | None:
        """The field of that name, in whichever stage has one."""
        return next((each[name] for each in map(asdict, self.stages) if name in each), None)

    @property
    def step(self) -> Tensor | None:
        return self.tensor("step")

    @property
    def sums(self) -> bool:
        """Whether the kernel writes partial sums for a batch norm."""
        return self.has(Moments, NormSums)

    @property
    def only_pools(self) -> bool:
        others = self.tensor("scale") or self.tensor("bias") or self.dropout
        return self.has(MaxPool) and not others and self.function == IDENTITY

    def staged_bytes(self, target: GpuTarget) -> int:
        """The size of an element in the staging buffer.

        It is fp32, unless the epilogue only rounds. Then the rounding can be done first.
        """
        computes = self.tensor("scale") or self.tensor("bias") or self.function != IDENTITY
        padded = self.output.channels % CHANNEL_MULTIPLE
        rounds_only = not (computes or self.dropout or padded or self.has(Add, MaxPool, Unpool))
        return target.itemsize(self.output) if rounds_only else 4

    def cost(self, target: GpuTarget) -> EpilogueCost:
        """What the choice of a tile needs to know of it. The cycles are fitted to an H100."""
        read = map(self.tensor, ("addend", "activated", "preactivation", "norm_input"))
        moved = sum(
            map(target.bytes, filter(None, (*read, self.tensor("unpooled") or self.output)))
        )
        accumulators = stored_size(self.output) * (4 if self.has(MaxPool) else 1)
        staged = self.staged_bytes(target)
        cycles = 700 if staged == 2 else 1000
        if not self.has(MaxPool):  # which leaves a quarter of the elements
            is_cheap = self.function.name in ("identity", "relu", "leaky_relu") and not self.dropout
            cycles += 350 * self.sums + 700 * (not is_cheap) + 600 * self.has(Unpool)
        loads = sum(map(self.has, LOADING_STAGES))
        vectors = sum(bool(self.tensor(n)) for n in ("scale", "bias", "norm_scale", "norm_shift"))
        return EpilogueCost(staged, moved / accumulators, cycles, loads, vectors, self.sums)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """The defines of epilogue.cuh and functions.cuh."""
        optional = "scale", "bias", "activated", "norm_scale", "norm_shift"
        strides = (stage.stride for stage in self.stages if isinstance(stage, Add))
        saved = self.tensor("activated") or self.tensor("preactivation")
        # Training and inference share a kernel, which checks whether it was given what it can save.
        can_save = self.has(Activate) and not self.function.backward_from_output
        can_mask = self.has(Activate) and self.has(Add) and self.function.name == "relu"
        # So do layers with a folded batch norm and no function, with and without a residual sum.
        is_folded = self.tensor("bias") and (self.tensor("scale") or self.has(KeepLive))
        can_add = bool(is_folded) and self.function == IDENTITY and not self.has(MaxPool)
        return {
            **function_defines(self.function, self.dropout),
            **{f"HAS_{name.upper()}": self.tensor(name) is not None for name in optional},
            "HAS_PREACTIVATION": can_save or self.has(DerivativeAtInput),
            "HAS_ADDEND": can_add or self.has(Add),
            "HAS_MASK": can_mask or self.tensor("mask") is not None,
            "ADDEND_STRIDE": next(strides, 1),
            "KEEPS_LIVE": self.has(KeepLive),
            "OUTPUT_TYPE": target.type_name(self.tensor("unpooled") or self.output),
            "ADDEND_TYPE": target.type_name(self.tensor("addend")),
            "SAVED_TYPE": target.type_name(saved),
            "NORM_INPUT_TYPE": target.type_name(self.tensor("norm_input")),
            "SUMS": self.sums,
            "POOLS": self.has(MaxPool),
            "UNPOOLS": self.has(Unpool),
            "ROUND_ONLY": self.staged_bytes(target) == 2,
            "PADDED": self.output.channels % CHANNEL_MULTIPLE > 0,
        }

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """The arguments for EPILOGUE_PARAMETERS."""
        result, (_, *lengths) = self.tensor("unpooled") or self.output, stored_shape(self.output)
        divisors = list(map(divisor, (math.prod(lengths), *lengths[1:])))
        image = np.array([(divisors, self.output.channels, result.shape[2:4])], IMAGE)
        pointers = {name: self.tensor(name) for name in POINTERS}
        pointers["targets"] = self.dropout.targets if self.dropout else None
        return result, image, *pointers.values()


def _derivative(op: ConvInputGradient) -> Derivative | None:
    """The cheapest way to the derivative: a bit, a tensor that is read anyway, or a saved one."""
    activation = (op.consumer or op).activation
    if activation.mask:
        return DerivativeByMask(activation.mask)
    norm = op.consumer if op.consumer and op.consumer.batch_norm else None
    if norm and norm.preactivation and not norm.has_addend and activation.function != IDENTITY:
        return DerivativeAfterNorm(norm.preactivation.scale, norm.preactivation.shift)
    if activation.y:
        return DerivativeAtOutput(activation.y)
    return DerivativeAtInput(op.preactivation) if op.preactivation else None
