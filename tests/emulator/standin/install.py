"""Puts the stand-in libraries under this process. It must run before CuPy is imported."""

import ctypes
import functools

from cudacnn.kernels.cuda.runtime import compiler, opening
from cudacnn.kernels.cuda.runtime.device import Span
from tests.emulator.standin import Settings, cufft, nccl
from tests.emulator.standin.cudart import Cudart
from tests.emulator.standin.gpu import Gpu
from tests.emulator.standin.libcuda import Libcuda
from tests.emulator.standin.library import function_names, serve


@functools.cache
def install():
    """Returns the GPU's state, so a test can call this again to look at it."""
    gpu = Gpu(Settings.inherited())
    libcuda, cudart = Libcuda(gpu), Cudart(gpu)
    serve(libcuda, "libcuda.so.1", gpu)
    serve(cufft.Cufft(gpu), "libcufft.so.12", gpu, cufft.UNUSED.split())
    serve(nccl.Nccl(gpu), "libnccl.so.2", gpu, nccl.UNUSED.split())
    _replace_runtime(serve(cudart, "libstandin_cudart.so", gpu), function_names(cudart))
    _observe_cubins(libcuda)
    _observe_arguments(libcuda)
    return gpu


def _replace_runtime(library, names):
    """From 14.3 on, CuPy takes the runtime's functions from this table as it is imported."""
    from cuda.bindings import cyruntime

    for name in names:
        capsule = ctypes.py_object(cyruntime.__pyx_capi__[name])
        ctypes.pythonapi.PyCapsule_SetPointer(capsule, getattr(library, name))


def _observe_cubins(libcuda):
    """The driver sees only a cubin, but the emulator needs the source that it came from."""
    cubin = compiler.cubin

    def observed(variant, capability):
        code = cubin(variant, capability)
        libcuda.variants[code] = variant
        return code

    compiler.cubin = observed


def _observe_arguments(libcuda):
    """cuLaunchKernel is not told the number or the sizes of its arguments, so check them here."""
    open_driver = opening._open_driver

    def observed(index):
        driver = open_driver(index)
        prepare = driver.kernel

        def kernel(module, name, grid, block, arguments, shared_bytes):
            enqueue = prepare(module, name, grid, block, arguments, shared_bytes)
            sizes = [8 if isinstance(a, Span) else a.nbytes for a in arguments]
            libcuda.last_function.kernel.check_arguments(sizes)
            return enqueue

        driver.kernel = kernel
        return driver

    opening._open_driver = observed
