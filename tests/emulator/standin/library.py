"""Builds a shared library whose C functions are the methods of a Python object.

Every C function takes 16 integer arguments and hands them to one callback. The calling conventions
of x86-64 and AArch64 allow that for any function whose own arguments are integers or pointers.
A method receives as many as it names; one annotated `c_int` is cut to its 32 bits.
"""

import atexit
import ctypes
import inspect
import sys
import traceback

from tests.emulator import build
from tests.emulator.standin import gpu as status
from tests.emulator.standin.gpu import Status
from tests.emulator.streams import KernelError

ARGUMENTS = 16
CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
# While a kernel hangs, these block in C, where Python cannot run its signal handlers.
WAIT_FOR_THE_GPU = {
    "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaFree", "cudaFreeHost", "cuModuleUnload",
}  # fmt: skip
SURVIVE_A_FAULT = {"cudaGetDevice", "cudaSetDevice", "cuGetErrorName", "cuGetErrorString"}

SOURCE = """
#include <dlfcn.h>
#include <unistd.h>
using u64 = unsigned long;
#define FUNCTION(name, index, when_hung)                     \\
  int name({parameters}) {{                                  \\
    u64 arguments[] = {{{arguments}}};                       \\
    if (hung && *hung) {{ when_hung; }}                      \\
    return callback ? callback(index, arguments) : 0;        \\
  }}
extern "C" {{
int (*callback)(int, u64*);
const int* hung;
{functions}
static int not_supported() {{ return 801; }}
int cuGetProcAddress_v2(const char* name, void** found, int, u64, int* result) {{
  *found = dlsym(dlopen("{soname}", RTLD_LAZY), name);
  if (!*found) *found = (void*)not_supported;
  if (result) *result = 0;
  return 0;
}}
}}
"""


def function_names(api):
    return [name for name in dir(type(api)) if not name.startswith("_")]


def serve(api, soname, gpu, unused=()):
    """Loads the library. From then on, `dlopen(soname)` finds it in place of NVIDIA's."""
    names = function_names(api)
    functions = [f"FUNCTION({name}, {i}, {_when_hung(name)})" for i, name in enumerate(names)]
    source = SOURCE.format(
        parameters=", ".join(f"u64 a{i}" for i in range(ARGUMENTS)),
        arguments=", ".join(f"a{i}" for i in range(ARGUMENTS)),
        functions="\n".join(
            functions + [f"void {name}() {{ __builtin_trap(); }}" for name in unused]
        ),
        soname=soname,
    )
    options = ["library.cpp", f"-Wl,-soname,{soname},--default-symver"]
    library = ctypes.CDLL(build.shared_library({"library.cpp": source}, options))
    methods = [getattr(api, name) for name in names]
    signatures = [list(inspect.signature(method).parameters.values()) for method in methods]

    def dispatch(index, words):
        arguments = [
            ctypes.c_int(word).value if parameter.annotation is ctypes.c_int else word
            for parameter, word in zip(signatures[index], words[:ARGUMENTS], strict=False)
        ]
        return _call(methods[index], arguments, gpu)

    callback, slot = CALLBACK(dispatch), ctypes.c_void_p.in_dll(library, "callback")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "hung").value = ctypes.addressof(gpu.hung)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # C holds it until the process ends
    # CuPy's destructors still make calls while the interpreter shuts down.
    atexit.register(setattr, slot, "value", None)
    return library


def _when_hung(name):
    if name == "cudaEventQuery":
        return f"return {status.NOT_READY}"
    return "for (;;) pause()" if name in WAIT_FOR_THE_GPU else ""


def _call(method, arguments, gpu):
    """Calls a method, and turns its outcome into a status."""
    name = method.__name__
    gpu.calls[name] += 1
    if gpu.sticky_error and name not in SURVIVE_A_FAULT:
        return gpu.sticky_error
    try:
        call, _, code = gpu.settings.fail.rpartition(":")
        if call in (f"{name}:{gpu.calls[name]}", f"{name}:*"):
            raise Status(int(code))
        method(*arguments)
        return 0
    except Status as refusal:
        code, reason = refusal.code, refusal.reason
    except KernelError as error:
        code, reason = status.ILLEGAL_ADDRESS, error
    except BaseException:  # nothing can be raised through C
        code, reason = status.UNKNOWN, traceback.format_exc()
    if reason:
        print(f"stand-in: {name}: {reason}", file=sys.stderr)
    if code == status.ILLEGAL_ADDRESS:
        gpu.sticky_error = code
    return code
