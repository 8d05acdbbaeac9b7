"""Compiles the runtime and the kernels with g++, into libraries cached by their content."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import platformdirs

HERE = Path(__file__).parent
# Not under CUDACNN_CACHE, which tests point at empty folders.
CACHE = Path(
    os.environ.get("CUDACNN_EMULATOR_CACHE") or platformdirs.user_cache_dir("cudacnn-emulator")
)
COMMON = "g++ -std=c++20 -I. -shared -fPIC -pipe -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-psabi"
RUNTIME = "-O2 -fvect-cost-model=dynamic -fno-semantic-interposition -Wl,-Bsymbolic launch.cpp"
# At -O0, each access keeps the width that it has in the source. The sanitizers only insert
# calls to their hooks, which memory.hpp implements.
KERNEL = """-O0 -nostdlib -fno-exceptions -fno-gnu-unique -Wl,-Bsymbolic entry.cpp
    -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0
    -fsanitize=bounds,integer-divide-by-zero"""
_RUNTIME_LOCK = threading.Lock()


def _texts(*patterns):
    return {path.name: path.read_text() for p in patterns for path in sorted(HERE.glob(p))}


def shared_library(sources, options):
    command = COMMON.split() + options
    path = CACHE / f"{hashlib.sha256(repr((sources, command)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for name, text in sources.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text)
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr)
            Path(folder, "a.out").replace(path)
    return str(path.resolve())


@functools.cache
def runtime():
    """Calls hold the GIL: the runtime is not reentrant."""
    path = shared_library(_texts("*.cpp", "*.hpp", "*.cuh"), RUNTIME.split())
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # kernels find its symbols as they load
    library.run_grid.restype = ctypes.c_char_p
    return library


def _describe_kernels(text):
    """Puts a `NAME_entry` just before each kernel, so that any #if around it covers both."""
    head = r'extern "C"\s+__global__\s+((?:[^{;]*?))(\w+)\s*(\((?:[^(){;]|\([^()]*\))*\))\s*\{'

    def describe(found):
        qualifiers, name, parameters = found.groups()
        bounds = re.search(r"__launch_bounds__\((.*)\)", qualifiers, re.DOTALL)
        entry = f"EMULATOR_ENTRY({name}, {parameters}, {bounds[1] if bounds else 1024})"
        return f"{' '.join(entry.split())} {found[0]}"

    return re.sub(head, describe, text)


def kernel_library(variant):
    sources = {name: _describe_kernels(text) for name, text in variant.sources().items()}
    sources |= _texts("cuda.hpp") | {"common/ptx.cuh": (HERE / "ptx.cuh").read_text()}
    sources["entry.cpp"] = f'#include "cuda.hpp"\n{variant.main()}'
    path = shared_library(sources, KERNEL.split())
    with _RUNTIME_LOCK:
        runtime()  # the kernel links to it
    return ctypes.PyDLL(path)
