"""Turns a traced function into machine code, which is cached on disk.

The key is a hash of the function's whole IR, the processor and LLVM's version, so an entry is never
stale. LLVM is imported at the first call: a run on a GPU loads it only to shrink many photos.
"""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from cudacnn.kernels.cache import cached_bytes
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget, processor
from cudacnn.kernels.cpu.jit.values import TRACING, FunctionText, Value

if TYPE_CHECKING:
    import llvmlite.binding as llvm

# Every function is int64 f(int64 *words, int64 number, uint8 *scratch, int64 previous).
Body = Callable[[Pointer, Value, Pointer], None]
Native = Callable[[int, int, int | None], int]
NAME = "@kernel("
SPEED_LEVEL = 2
CACHE_FOLDER = "cpu-kernels"

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a call
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compile_function(body: Body, target: CpuTarget) -> int:
    """Returns its address, which stays valid for the life of the process."""
    with _lock:
        return _load(trace(body, target))


@functools.cache
def python_function(body: Body, target: CpuTarget) -> Native:
    """Calls the compiled body with addresses, and releases the GIL while it runs."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return prototype(compile_function(body, target))


def trace(body: Body, target: CpuTarget) -> str:
    token = TRACING.set(function := FunctionText(target))
    try:
        words, scratch = Pointer("%words", np.dtype(np.int64)), Pointer("%scratch", np.dtype("u1"))
        body(words, Value("%number", "i64"), scratch)
    finally:
        TRACING.reset(token)
    header = f"define i64 {NAME}ptr %words, i64 %number, ptr %scratch, i64 %previous) nounwind {{"
    lines = *function.declarations, header, *function.allocations, *function.lines, "ret i64 0", "}"
    return "\n".join(lines)


def optimized(text: str, machine: "llvm.TargetMachine") -> "llvm.ModuleRef":
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(SPEED_LEVEL)
    # Kernels are vectorised and unrolled as they are written.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


@functools.cache
def _load(text: str) -> int:
    import llvmlite.binding as llvm

    machine, engine = _engine()
    inputs = text, processor(), llvm.llvm_version_info, SPEED_LEVEL
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    symbol = f"kernel_{key}"
    text = text.replace(NAME, f"@{symbol}(")
    code = cached_bytes(CACHE_FOLDER, key, lambda: machine.emit_object(optimized(text, machine)))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)


@functools.cache
def _engine() -> tuple["llvm.TargetMachine", "llvm.ExecutionEngine"]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, name, features = processor()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    return machine, engine
