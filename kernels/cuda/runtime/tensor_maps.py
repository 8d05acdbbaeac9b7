"""Encodes TMA tensor maps through ctypes: cuda-bindings does not align them as the driver needs."""

import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from cudacnn.kernels.cuda.runtime import libcuda
from cudacnn.kernels.cuda.runtime.device import Axes, Span

MAP_BYTES = 128  # also its alignment
CHANNELS_PER_PIXEL = 64  # one row of the 128-byte swizzle


def tiled(span: Span, sizes: Axes, strides: Axes, box: Axes) -> np.ndarray:
    return _encode("Tiled", span, sizes, strides, _ints(box), _ints([1] * len(sizes)))


def im2col(
    span: Span, sizes: Axes, strides: Axes, lower: Axes, upper: Axes, steps: Axes, pixels: int
) -> np.ndarray:
    corners, element_strides = (_ints(lower), _ints(upper)), _ints([1, *steps, 1])
    box = CHANNELS_PER_PIXEL, int(pixels)
    return _encode("Im2col", span, sizes, strides, *corners, *box, element_strides)


def _ints(values: Axes, kind: Any = ctypes.c_int32) -> ctypes.Array:
    return (kind * len(values))(*values)


def _encode(
    mode: str, span: Span, sizes: Axes, strides: Axes, *of_mode: ctypes.Array | int
) -> np.ndarray:
    raw = np.zeros(2 * MAP_BYTES, np.uint8)
    encoded = raw[-raw.ctypes.data % MAP_BYTES :][:MAP_BYTES]
    status = getattr(libcuda.library(), f"cuTensorMapEncode{mode}")(
        ctypes.c_void_p(encoded.ctypes.data),
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
        len(sizes),
        ctypes.c_void_p(span.address),
        _ints(sizes, ctypes.c_uint64),
        _ints(strides, ctypes.c_uint64),
        *of_mode,
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # that is, zeros
    )
    libcuda.check(status)
    return encoded.view(f"V{MAP_BYTES}")  # CuPy passes an array of one element by value
