"""Puts the stand-in libraries under this process. It must run before CuPy is imported."""

import ctypes
import functools

from tests.emulator.standin import Settings, cufft, nccl
from tests.emulator.standin.cudart import Cudart
from tests.emulator.standin.gpu import Gpu
from tests.emulator.standin.libcuda import Libcuda
from tests.emulator.standin.library import function_names, serve


@functools.cache
def install():
    """Returns the GPU's state, so a test can call this again to look at it."""
    gpu = Gpu(Settings.inherited())
    libcuda = Libcuda(gpu)
    cudart = Cudart(gpu, on_open=functools.cache(lambda: _observe(libcuda)))
    serve(libcuda, "libcuda.so.1", gpu)
    serve(cufft.Cufft(gpu), "libcufft.so.12", gpu, cufft.UNUSED.split())
    serve(nccl.Nccl(gpu), "libnccl.so.2", gpu, nccl.UNUSED.split())
    _replace_runtime(serve(cudart, "libstandin_cudart.so", gpu), function_names(cudart))
    return gpu


def _replace_runtime(library, names):
    """From 14.3 on, CuPy takes the runtime's functions from this table as it is imported."""
    from cuda.bindings import cyruntime

    for name in names:
        capsule = ctypes.py_object(cyruntime.__pyx_capi__[name])
        ctypes.pythonapi.PyCapsule_SetPointer(capsule, getattr(library, name))


def _observe(libcuda):
    """Tells the stand-in two things that a real driver is never told."""
    from cudacnn.kernels.cuda.runtime import compiler
    from cudacnn.kernels.cuda.runtime.device import Span
    from cudacnn.kernels.cuda.runtime.driver import CupyDriver

    build, prepare = compiler.cubin, CupyDriver.kernel

    def cubin(variant, capability):
        """The emulator needs the source that a cubin came from."""
        code = build(variant, capability)
        libcuda.variants[code] = variant
        return code

    @functools.wraps(prepare)
    def kernel(driver, module, name, grid, block, arguments, *options):
        """Checks the number and the sizes of a launch's arguments."""
        enqueue = prepare(driver, module, name, grid, block, arguments, *options)
        sizes = [8 if isinstance(a, Span) else a.nbytes for a in arguments]
        libcuda.last_function.kernel.check_arguments(sizes)
        return enqueue

    compiler.cubin, CupyDriver.kernel = cubin, kernel
