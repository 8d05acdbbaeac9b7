"""What both emulated drivers share: CUDA's limits, and running a kernel or an FFT on the host."""

import ctypes
import math

import numpy as np

from tests.emulator import build
from tests.emulator.streams import require

MAX_GRID, MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MAX_ARGUMENT_BYTES = 4096


def array_at(address, shape, dtype=np.uint8):
    """A view of the memory at an address."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def launch_dimensions(grid, block, arguments):
    """The grid and the block as a 2 x 3 array, if they and the arguments are within limits."""
    dimensions = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]])
    within = (dimensions >= 1) & (dimensions <= [MAX_GRID, MAX_BLOCK])
    require(within.all(), f"bad grid {grid} or block {block}")
    require(sum(a.nbytes for a in arguments) <= MAX_ARGUMENT_BYTES, "over 4 KB of arguments")
    return dimensions.astype(np.uint32)


def run_kernel(
    module, name, dimensions, shared_bytes, card, arguments, spans, reverse=False, conflicts=None
):
    """Runs a kernel that may touch only `spans`. Returns those that it read, and those it wrote.

    `conflicts` is a Counter of shared-memory bank conflicts by kernel, if they are to be counted.
    """
    rows = [(argument.ctypes.data, argument.nbytes, 0) for argument in arguments]
    regions = np.array(rows + [(span.address, span.size, 0) for span in spans], np.uint64)
    count = None if conflicts is None else (ctypes.c_uint64 * 1)()
    problem = build.runtime().run_grid(
        getattr(module, f"{name}_entry"), dimensions.ctypes, shared_bytes, card.shared_bytes,
        reverse, regions.ctypes, len(arguments), len(regions), count,
    )  # fmt: skip
    require(not problem, f"{name}: {problem and problem.decode()}")
    if count:
        conflicts[name] += count[0]
    uses = regions.reshape(-1, 3)[len(arguments) :, 2].tolist()
    read, written = 1, 2  # `Use` in memory.hpp
    return [
        [s for s, use in zip(spans, uses, strict=True) if use & kind] for kind in (read, written)
    ]


def run_fft(shape, planes_address, spectrum_address, inverse):
    """An unscaled real transform over every axis but the first, as cuFFT computes it."""
    planes = array_at(planes_address, shape, np.float32)
    spectrum = array_at(spectrum_address, (*shape[:-1], shape[-1] // 2 + 1), np.complex64)
    axes = range(1, len(shape))
    if inverse:
        planes[:] = np.fft.irfftn(spectrum, shape[1:], axes, norm="forward")
        spectrum[:] = np.nan  # cuFFT may overwrite its input
    else:
        spectrum[:] = np.fft.rfftn(planes, axes=axes)


def encode_tiled(span, sizes, strides, box):
    require(all(1 <= n <= 256 for n in box), f"bad box {box}")
    return _encode(span, sizes, strides, box, [0] * 6)


def encode_im2col(span, sizes, strides, lower, upper, steps, channels, pixels):
    require(1 <= pixels <= 1024, f"bad number of pixels {pixels}")
    require(all(1 <= step <= 8 for step in steps), f"bad stride {steps}")
    require(all(-128 <= corner < 128 for corner in (*lower, *upper)), "bad corners")
    require((np.add(sizes[1:3], upper) > lower).all(), "the bounding box is empty")
    return _encode(span, sizes, strides, (channels, pixels, 1, 1), [*lower, *upper, *steps])


def _encode(span, sizes, strides, box, traversal):
    """A tensor map as the 16 words of `Map` in instructions.hpp."""
    require(len(sizes) == len(box) == len(strides) + 1 <= 4, "a tensor map needs 1 to 4 axes")
    require(min(sizes) >= 1, f"bad sizes {sizes}")
    require(span.address % 16 == 0, "a tensor map's data is misaligned")
    require(all(0 <= n < 2**40 and n % 16 == 0 for n in strides), f"bad strides {strides}")
    require(box[0] == 64, "a box's rows must fill the 128-byte swizzle")
    reach = 2 * sizes[0] + sum((n - 1) * step for n, step in zip(sizes[1:], strides, strict=True))
    require(reach <= span.size, "a tensor map reaches past its tensor")
    ones = [1] * (4 - len(sizes))
    words = np.array([span.address, len(sizes), *sizes, *ones, *strides, *ones, *box, *ones])
    return np.append(words, np.array(traversal, np.int32).view(np.int64))
