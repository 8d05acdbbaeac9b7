"""Compiles the matrix products for other processors too, and reads their inner loops."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.conv import int16
from cudacnn.kernels.cpu.conv.gemm import ROWS
from cudacnn.kernels.cpu.jit import compiler
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.lowering import Context, lower
from tests.kernels.convolutions import Layer

PROCESSORS = {
    "znver4": ("x86_64-unknown-linux-gnu", 64, 32),
    "haswell": ("x86_64-unknown-linux-gnu", 32, 16),
    "skylake-avx512": ("x86_64-unknown-linux-gnu", 64, 32),
    "neoverse-n1": ("aarch64-unknown-linux-gnu", 16, 32),
}
MULTIPLY_ADD = re.compile(r"\b(vfmadd\d+ps|fmla)\b")
INNERMOST_LOOP = re.compile(r"\n(\.LBB\w+):((?:\n\t.*)*?)\t\1\b")
VECTOR_SPILL = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+, \[sp")


def innermost_loops(launch, target, triple, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(triple).create_target_machine(name)
    text = compiler.trace(launch.variant(target).trace, target)
    assembly = machine.emit_assembly(compiler.optimized(text, machine))
    return [body for _, body in INNERMOST_LOOP.findall(assembly)]


@pytest.mark.parametrize(
    "name", [n if n == "haswell" else pytest.param(n, marks=pytest.mark.slow) for n in PROCESSORS]
)
def test_a_tile_stays_in_registers_and_uses_fused_multiply_adds(name):
    triple, *unit = PROCESSORS[name]
    target = CpuTarget(np.dtype(np.float32), *unit)
    program = [
        op
        for layer in (Layer(8, 16, 64, 64, 3, padding=1), Layer(8, 16, 64, 96, 1))
        for op in (layer.forward(bias=True, function=ops.Function("gelu")), layer.weight_gradient())
    ]
    for op in program:
        [launch] = [
            step
            for step in lower(op, Context(target, op.reads()))
            if step.body.__name__ in ("_correlate", "_weight_gradient")
        ]
        tile = dict(launch.constants)
        height, width, _ = tile.get("tiling") or (ROWS, tile["width"], False)
        products = height * width // target.lanes
        loops = innermost_loops(launch, target, triple, name)
        inner = [loop for loop in loops if len(MULTIPLY_ADD.findall(loop)) == products]
        assert inner, launch.body.__module__
        assert not any(map(VECTOR_SPILL.search, inner)), inner


@pytest.mark.slow
@pytest.mark.parametrize("name", ["znver3", "alderlake"])
def test_an_int16_tile_stays_in_registers(name):
    target = CpuTarget(np.dtype(np.float32), 32, 16, int16_gradients=True)
    layer = Layer(1, 16, 64, 96, 1)
    for op in layer.input_gradient(), layer.weight_gradient():
        launch = lower(op, Context(target, ()))[-1]
        loops = innermost_loops(launch, target, PROCESSORS["haswell"][0], name)
        [inner] = [loop for loop in loops if re.search("vpmaddwd|vpdpwssd", loop)]
        assert len(re.findall("vpmaddwd|vpdpwssd", inner)) == 2 * int16.HEIGHT * int16.WORDS
        assert not VECTOR_SPILL.search(inner), inner
