"""Runs programs on the CPU back end, as this machine's processor and as others."""

import numpy as np

from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.cpu.jit.kernel import allocate
from cudacnn.kernels.cpu.jit.target import CpuTarget

# Vector bytes and registers. LLVM can run vectors of any length on any processor.
VECTOR_UNITS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32)}
# These use AVX2's own instructions, so only a processor that has it can run them.
AVX2_PRODUCTS = {"zen3": (32, 16, True), "int16": (32, 16, False, True)}


def backend_for(precision="fp32", unit=None, threads=1):
    backend = CpuBackend(precision, threads=threads)
    if unit:
        backend.target = CpuTarget(backend.memory.real, *(VECTOR_UNITS | AVX2_PRODUCTS)[unit])
    return backend


def allocate_nans(size):
    """In place of the back end's `allocate`, it shows any use of memory that was not written."""
    block = allocate(size)
    block.base.fill(0xFF)
    return block


def run_program(program, inputs, backend):
    """Returns all that it writes. Real outputs start as NaN, so that a missed element shows."""
    outputs = [tensor for op in program for tensor in op.writes()]
    for tensor in *inputs, *outputs:
        tensor.persistent = True
    for tensor in outputs:
        if backend.memory.dtype(tensor).kind == "f":
            backend.write(tensor, np.full(tensor.shape, np.nan))
    for tensor, array in inputs.items():
        backend.write(tensor, array)
    backend.load([program])[0]()
    return {tensor: backend.read(tensor)() for tensor in outputs}


def assert_close(result, expected, tolerance):
    """Relative to the largest element."""
    expected = np.reshape(expected, result.shape)
    np.testing.assert_allclose(result, expected, 0, tolerance * np.nanmax(np.abs(expected)))
