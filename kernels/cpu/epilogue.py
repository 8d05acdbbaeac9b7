"""The element-wise stages that follow a convolution or make up a pointwise operation.

They work on a vector in registers. `index` is its place in the flattened tensor, and `channel` that
of its first lane. Stages that are None leave no code.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.cpu import random
from cudacnn.kernels.cpu.functions import CHEAP, Activation
from cudacnn.kernels.cpu.jit.control import interleaved
from cudacnn.kernels.cpu.jit.kernel import pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import lane_numbers
from cudacnn.kernels.cpu.jit.values import Int, Operand, Value, constant, where
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.tensor import Tensor


class Affine(NamedTuple):
    """x * scale + shift + addend"""

    scale: Pointer | None
    shift: Pointer | None
    addend: Pointer | None

    @classmethod
    def of(cls, scale: Tensor | None, shift: Tensor | None, addend: Tensor | None) -> "Affine":
        return cls(pointer(scale), pointer(shift), pointer(addend))

    def __call__(self, x: Value, index: Int, channel: Int) -> Value:
        if self.scale:
            x *= self.scale.load(channel)
        if self.shift:
            x += self.shift.load(channel)
        return x + self.addend.load(index) if self.addend else x


class Dropout(NamedTuple):
    targets: Pointer
    rate: Operand
    factor: Operand  # 1 / (1 - rate)
    salt: Int
    image_size: Int

    @classmethod
    def of(cls, dropout: ops.Dropout | None, y: Tensor) -> "Dropout | None":
        if dropout is None:
            return None
        rate, image_size = float(dropout.rate), y.size // y.shape[0]
        return cls(pointer(dropout.targets), rate, 1 / (1 - rate), dropout.salt, image_size)

    def __call__(self, x: Value, index: Value) -> Value:
        key = (self.targets + index // self.image_size).field("key")[0]
        elements = (index % self.image_size).to("i32") + lane_numbers()
        kept = random.uniform(key, self.salt, elements) >= constant(self.rate).to("float")
        return x * where(kept, self.factor, 0)


class ActivationGradient(NamedTuple):
    """An `ops.ActivationBackward` as a kernel's argument."""

    activation: Activation
    dropout: Dropout | None
    y: Pointer | None

    @classmethod
    def of(cls, backward: ops.ActivationBackward, dy: Tensor) -> "ActivationGradient":
        dropout = Dropout.of(backward.dropout, dy)
        return cls(Activation.of(backward.function), dropout, pointer(backward.y))

    def __call__(self, dy: Value, index: Value, x: Value | None = None) -> Value:
        """`x` is the function's input, for one whose derivative does not come from `y`."""
        if self.dropout:
            dy = self.dropout(dy, index)
        if x is None and self.y:
            x = self.y.load(index) * (1 - self.dropout.rate if self.dropout else 1)
        return dy if x is None else dy * self.activation.derivative(x)


class Destination(NamedTuple):
    """Where a vector goes. At most `room` lanes are written, which may be none."""

    offset: Value
    channel: Int
    room: Int


class Epilogue(NamedTuple):
    """What becomes of a result on its way to `y`. Forward and backward passes each use a part."""

    y: Pointer
    affine: Affine
    activation: Activation
    dropout: Dropout | None = None
    gradient: ActivationGradient | None = None
    preactivation: Pointer | None = None  # read if there is a `gradient`, and otherwise written

    @classmethod
    def forward(cls, op: ops.Conv | ops.Pointwise, affine: Affine) -> "Epilogue":
        dropout = Dropout.of(op.dropout, op.y)
        kept = op.preactivation if isinstance(op, ops.Conv) else None
        return cls(pointer(op.y), affine, Activation.of(op.function), dropout, None, pointer(kept))

    @classmethod
    def backward(cls, op: ops.ConvInputGradient) -> "Epilogue":
        affine, identity = Affine.of(None, None, op.addend), Activation.of(ops.IDENTITY)
        plain = op.activation == ops.NO_ACTIVATION  # then it shares the forward pass's kernels
        gradient = None if plain else ActivationGradient.of(op.activation, op.dx)
        return cls(pointer(op.dx), affine, identity, None, gradient, pointer(op.preactivation))

    @property
    def is_cheap(self) -> bool:
        """Whether it takes only a few instructions and registers for each vector."""
        stage: Epilogue | ActivationGradient = self.gradient or self
        return stage.activation.name in CHEAP and not stage.dropout

    def prefetch(self, index: Value) -> None:
        activated = self.gradient.y if self.gradient else None
        for tensor in self.y, self.affine.addend, activated, self.preactivation:
            if tensor:
                tensor.prefetch(index, to_write=tensor is self.y)

    def store(self, result: Value, index: Value, channel: Int, count: Int) -> None:
        """Writes no more than `count` lanes."""
        self.store_all([result], [Destination(index, channel, count)])

    def store_all(self, results: Sequence[Value], places: Sequence[Destination]) -> None:
        """All are computed before any is stored, so their activations overlap."""

        def write(tensor: Pointer, vectors: Sequence[Value]) -> None:
            tensor.store_all([(p.offset, x, p.room) for x, p in zip(vectors, places, strict=True)])

        inputs = [self.affine(x, p.offset, p.channel) for x, p in zip(results, places, strict=True)]
        if self.preactivation and not self.gradient:
            write(self.preactivation, inputs)
        write(self.y, interleaved(map(self._finished, inputs, (p.offset for p in places))))

    def _finished(self, result: Value, index: Value) -> Value:
        result = self.activation(result)
        if self.dropout:
            result = self.dropout(result, index)
        if self.gradient:
            x = self.preactivation.load(index) if self.preactivation else None
            result = self.gradient(result, index, x)
        return result


NO_AFFINE = Affine(None, None, None)


def write_mask(op: ops.Conv | ops.Pointwise | ops.Excite, memory: Memory) -> None:
    """No gradient here reads a mask, so this runs only as the reference for a GPU."""
    memory[op.mask] = np.packbits(memory[op.y] > 0, axis=-1, bitorder="little")
