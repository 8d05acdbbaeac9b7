"""Checks the CUDA kernels against the CPU back end, and compiles them for every target."""

import contextlib
import functools
import math
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.cuda import device_count, open_cuda
from cudacnn.kernels.cuda.launch import PRECISIONS, GpuTarget, Launch, stored_shape
from cudacnn.kernels.cuda.runtime import compiler, sass
from cudacnn.kernels.cuda.runtime.memory import corner
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.kernels.tensor import Real, ceil_div
from tests.emulator import CARD, TURING, KernelError, cuda_backend

TIERS = tuple(PRECISIONS)
HOPPER = GpuTarget(90, 132, 227 * 1024, "wgmma")
TARGETS = (
    GpuTarget(75, 40, 64 * 1024, "plain"),
    GpuTarget(80, 108, 163 * 1024, "mma"),
    GpuTarget(89, 128, 99 * 1024, "mma"),
    GpuTarget(90, 132, 227 * 1024, "plain"),
    GpuTarget(90, 132, 227 * 1024, "mma"),
    HOPPER,
    GpuTarget(75, 40, 64 * 1024, "mma-fp16"),
    GpuTarget(89, 128, 99 * 1024, "mma-fp16"),
    GpuTarget(100, 148, 227 * 1024, "mma"),
    GpuTarget(120, 170, 99 * 1024, "mma"),
)
BF16_ROUNDING, FP32_SUMS = 2**-8, 1e-5
DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
ROUNDING = {"bf16": BF16_ROUNDING, "fp16": 2**-11, "fp32": 0}


class WrongResult(AssertionError):
    pass


def _emulator(tier, reverse=False):
    return cuda_backend(tier, reverse=reverse, card=TURING if tier == "mma-fp16" else CARD)


def backends(tier):
    """A GPU if there is one; else the emulator, in both orders of threads."""
    if not device_count():
        return [_emulator(tier, reverse) for reverse in (False, True)]
    backend = open_cuda(0, PRECISIONS[tier], hopper=tier == "wgmma")
    if backend.target.tier != tier:
        pytest.skip(f"this GPU has no {tier} tier")
    return [backend]


def require_cufft():
    """The emulator has its own transforms."""
    if device_count():
        try:
            from cupy.cuda import cufft  # noqa: F401  (only this form finds pip's library)
        except ImportError:
            pytest.skip("needs the fft extra")


def as_stored(tensor, array, tier):
    """`array`, rounded to what the device can hold."""
    array = np.asarray(array)
    if not isinstance(tensor.dtype, Real):
        return array.astype(tensor.dtype)
    return array.astype(DTYPES[_precision(tensor, tier)]).astype(np.float32)


def _precision(tensor, tier):
    return PRECISIONS[tier] if tensor.dtype is Real.WORKING else "fp32"


@contextlib.contextmanager
def _made_persistent(tensors):
    scratch = [tensor for tensor in tensors if not tensor.persistent]
    for tensor in scratch:
        tensor.persistent = True
    try:
        yield scratch
    finally:
        for tensor in scratch:
            tensor.persistent = False


def compare(program, inputs, outputs=None, tier="mma", *, noise=FP32_SUMS, on=None):
    """Runs `program` on the CPU in float64 and on CUDA, and returns CUDA's outputs by tensor.

    `outputs` defaults to all that the program writes. Integers must be equal. A real element may
    be off by the rounding of its type, plus `noise` (a number, or a dict by tensor) times the
    largest of its tensor: the error of sums, and of any 16-bit values between kernels. Padding must
    hold zeros, and a second run must give the same bits. The emulator runs that one with its blocks
    and threads in reverse order. `on` is a back end to use in place of the tier's.
    """
    written = list(dict.fromkeys(tensor for op in program for tensor in op.writes()))
    outputs = written if outputs is None else list(outputs)
    named = [*written, *(tensor for op in program for tensor in op.reads())]
    initial = {tensor: tensor.initial for tensor in named if tensor.initial is not None}
    inputs = {t: as_stored(t, array, tier) for t, array in (initial | inputs).items()}
    expected = run_on(CpuBackend(precision="fp64"), program, inputs, outputs)
    with _made_persistent([*inputs, *outputs]) as scratch:
        backend = on or backends(tier)[0]
        (run,) = backend.load([program])
        runs = []
        for reverse in False, True:
            backend.driver.reverse = reverse  # a real driver ignores it
            _fill(backend, run.pool, 0xFF)
            for tensor in (t for t in written if t.persistent and t not in inputs):
                _fill(backend, backend.memory.span(tensor), 0xFF if tensor in scratch else 0)
            for tensor, array in inputs.items():
                backend.write(tensor, array)
            run()
            runs.append({tensor: _read_stored(backend, tensor) for tensor in outputs})
        results = {tensor: backend.read(tensor)() for tensor in outputs}
    for tensor in outputs:
        rounding = ROUNDING[_precision(tensor, tier)]
        allowed = noise.get(tensor, FP32_SUMS) if isinstance(noise, dict) else noise
        require_close(tensor.name, results[tensor], expected[tensor], rounding, allowed)
        _require_zero_padding(tensor, runs[0][tensor])
        if runs[0][tensor].tobytes() != runs[1][tensor].tobytes():
            raise WrongResult(f"{tensor.name} differs on a second run")
    return results


def run_on(backend, program, inputs, outputs):
    """Runs a program once, and returns the values of `outputs`."""
    with _made_persistent([*inputs, *outputs]):
        for tensor, array in inputs.items():
            backend.write(tensor, array)
        backend.load([program])[0]()
        return {tensor: backend.read(tensor)() for tensor in outputs}


def bank_conflicts(program, inputs, tier="mma", **tolerances):
    """Compares on the emulator, and returns each kernel's count of bank conflicts."""
    backend = _emulator(tier)
    backend.driver.bank_conflicts = Counter()
    compare(program, inputs, tier=tier, on=backend, **tolerances)
    assert backend.driver.bank_conflicts, "no kernel was counted"
    return {kernel: count // 2 for kernel, count in backend.driver.bank_conflicts.items()}  # 2 runs


@contextlib.contextmanager
def planted_fault(folder, file, old, new):
    """Edits a copy of the kernels' sources in `folder`, and requires that the block then fails."""
    shutil.copytree(compiler.SOURCES, folder, dirs_exist_ok=True)
    text = (folder / file).read_text()
    assert text.count(old) == 1
    (folder / file).write_text(text.replace(old, new))
    with mock.patch.object(compiler, "SOURCES", folder), pytest.raises((WrongResult, KernelError)):
        yield


def _fill(backend, span, byte):
    """0xFF makes NaN of padding too, as scratch memory may hold anything."""
    pinned = backend.driver.pinned(span.size)
    pinned.fill(byte)
    backend.driver.upload(span, pinned, backend.stream)
    backend.driver.synchronize(backend.driver.record(backend.stream))


def _read_stored(backend, tensor):
    stored = backend.memory.read_stored(tensor, 0, stored_shape(tensor)[0])().copy()
    return stored.view(DTYPES["bf16"]) if backend.target.is_bf16(tensor) else stored


def require_close(name, result, expected, rounding, noise):
    """Element by element. NaN and infinity pass only where the reference has the same."""
    if result.dtype.kind in "fc":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        good = np.isclose(result, expected, rounding, noise * largest, equal_nan=True)
    else:
        good = result == expected
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        raise WrongResult(
            f"{name} is wrong in {(~good).sum()} of {good.size} elements; "
            f"at {at} it is {result[at]}, not {expected[at]}"
        )


def _require_zero_padding(tensor, stored):
    if stored.shape != tensor.shape:
        padding = stored.copy()
        padding[corner(tensor.shape)] = 0
        if padding.any():
            raise WrongResult(f"{tensor.name} is wrong in its padding, which must hold zeros")


@dataclass(frozen=True)
class Usage:
    kernel: str
    target: GpuTarget
    registers: int
    stack_bytes: int  # local memory: spills, and arrays that are indexed at run time


def compile_everywhere(program, targets=TARGETS):
    """Compiles each kernel with NVRTC, holds it to each target's limits, and returns its Usage."""
    pytest.importorskip("cuda.bindings.nvrtc")
    return [usage for target in targets for usage in _compile_for(program, target)]


_compiled = functools.cache(compiler.run_nvrtc)  # many programs share their small kernels


def _compile_for(program, target):
    calls = [call for task in lower(program, target) for call in task.calls]
    launches = [(call, compiler.Variant.of(call)) for call in calls if isinstance(call, Launch)]
    variants = list(dict.fromkeys(variant for _, variant in launches))
    built = compiler.in_parallel(lambda v: _compiled(v, target.capability), variants)
    for launch, variant in launches:
        cubin, log = built[variants.index(variant)]
        report = log.split(f"entry function '{launch.kernel}'")[1].split("entry function")[0]
        registers, stack, static = (
            int(found[1]) if (found := re.search(rf"(\d+) {unit}", report)) else 0
            for unit in ("registers", "bytes stack frame", "bytes smem")
        )
        where = f"{launch.kernel} on {target}"
        assert static + launch.shared_bytes <= target.shared_bytes, f"{where}: shared memory"
        # ptxas gives a C75xx, and no warning, if it serialises wgmmas or ignores setmaxnreg.
        assert "warning" not in log and "C75" not in log, log
        if target.tier == "wgmma" and not Path(launch.file).is_absolute():  # not a test's own
            assert sass.waits_first(cubin, launch.kernel), f"{where}: an access before its wait"
        threads = 32 * ceil_div(math.prod(launch.block), 32)
        assert 0 < 8 * ceil_div(registers, 8) * threads <= 65536, f"{where}: registers"
        if "CONSUMERS" in launch.defines:  # with fewer at the start, setmaxnreg_inc would hang
            assert registers == 65536 // (threads * launch.defines["BLOCKS_PER_SM"]) // 8 * 8, where
        yield Usage(launch.kernel, target, registers, stack)
