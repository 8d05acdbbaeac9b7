"""Tensors, random inputs and the ways to check them, for the tests of memory-bound kernels."""

import functools
import zlib

import numpy as np
import pytest

from cudacnn.kernels import records
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.kernels.harness import TARGETS, compare, compile_everywhere


def maps(name, shape, dtype=Real.WORKING):
    """An N x D x H x W x C tensor. Spatial axes that `shape` leaves out have size 1."""
    return Tensor(name, (shape[0], *[1] * (5 - len(shape)), *shape[1:]), dtype)


def vectors(names, channels):
    return [Tensor(name, (channels,), Real.FULL) for name in names.split()]


def unpadded(name, shape, dtype=Real.FULL):
    return Tensor(name, shape, dtype if isinstance(dtype, Real) else np.dtype(dtype), padded=())


def arena(name, dtype=Real.FULL):
    """Two filters and a bias; the largest spans several blocks."""
    shapes = [((1, 9, 19, 21), (-2, -1)), ((1, 21), (-1,)), ((1, 1, 3, 5), (-2, -1))]
    return Arena(Tensor(f"{name}{i}", s, dtype, padded) for i, (s, padded) in enumerate(shapes))


def generator(tensor):
    return np.random.default_rng(zlib.crc32(tensor.name.encode()))


def normal(*tensors):
    return {t: generator(t).standard_normal(t.shape) for t in tensors if t}


def positive(*tensors):
    return {t: generator(t).uniform(0.5, 2, t.shape) for t in tensors if t}


def inputs_of(program):
    """Random values for the real tensors that it only reads, and for its running statistics."""
    written = {tensor for op in program for tensor in op.writes()}
    read = (tensor for op in program for tensor in op.reads() if tensor not in written)
    running = (tensor for tensor in written if tensor.name.startswith("running"))
    return normal(*(t for t in read if isinstance(t.dtype, Real))) | positive(*running)


def record(name, dtype, shape=(1,), **fields):
    values = np.zeros(shape, dtype)
    for field, value in fields.items():
        values[field] = value
    return Tensor(name, shape, dtype, padded=(), persistent=True, initial=values)


def step_of(**fields):
    return record("step", records.STEP, **fields)


def loss_scale_of(scale=1024, **fields):
    return record("loss_scale", records.LOSS_SCALE, scale=scale, **fields)


def targets_of(count, **fields):
    return record("targets", records.TARGET, (count,), key=np.arange(count) * 7919 + 3, **fields)


def require_registers_only(program, targets=TARGETS):
    usages = compile_everywhere(program, targets)
    assert usages and not [usage for usage in usages if usage.stack_bytes]


def _compiles(program, *_, **__):
    require_registers_only(program)


_FP32, _BF16, _FP16 = (functools.partial(compare, tier=t) for t in ("plain", "mma", "mma-fp16"))


def _checks(marks):
    ways = [
        pytest.param(_FP32, id="fp32", marks=marks),
        pytest.param(_FP16, id="fp16", marks=marks),
        pytest.param(_BF16, id="bf16"),
        pytest.param(_compiles, id="compiles", marks=pytest.mark.slow),
    ]
    return pytest.mark.parametrize("check", ways)


# These decorators give a test a parameter `check`, which is called like `compare`. With the second,
# only bf16 is in the quick tier.
in_all_precisions, in_bf16_first = _checks(()), _checks(pytest.mark.slow)
