"""Runs the real kernels and launchers on the CPU.

backend = cuda_backend("mma")                  a CudaBackend on the emulator
with emulated(): ...                           `--device cuda` opens the emulator
python -m tests.emulator ARGS                  the same for a whole cudacnn command
python -m tests.emulator --through-cupy ARGS   under the real CuPy and driver.py; see standin/
"""

import importlib

from tests.emulator.streams import KernelError

IN_BACKENDS = "CARD", "TURING", "EmulatedDriver", "cuda_backend", "emulated"
__all__ = ["KernelError", *IN_BACKENDS]


def __getattr__(name):
    """The stand-in shares this package, and must not import cudacnn before a command does."""
    if name not in IN_BACKENDS:
        raise AttributeError(name)
    return getattr(importlib.import_module("tests.emulator.backends"), name)
