"""The fused passes of squeeze and excitation: the CPU's against the unfused ones, then CUDA's."""

import math

import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.cuda.runtime.survey import H100
from cudacnn.layers.plan.fusion.squeeze_excite import fuse_squeeze_excite
from tests.emulator import CARD, cuda_backend
from tests.kernels.harness import TARGETS, bank_conflicts, compare, require_close, run_on
from tests.kernels.pointwise import RELU
from tests.kernels.samples import in_bf16_first, inputs_of, require_registers_only
from tests.kernels.squeeze_excite import block, with_gradient, with_residual, with_scaling

SHAPE = (5, 3, 4, 13)


def scaled_by(scaling, *fields):
    program = block(SHAPE)
    norm = program[-1].scaling
    return with_gradient(program, scaling=scaling(*(getattr(norm, name) for name in fields)))


BLOCKS = {
    "silu, in a short batch": lambda: block(SHAPE, 4),
    "no live image": lambda: block(SHAPE, 0),
    "a volume, summed": lambda: block((2, 2, 3, 2, 3), 2, ops.Function("sigmoid"), "sum"),
    "relu, in several blocks": lambda: block((2, 5, 7, 300), function=RELU),
    "frozen statistics": lambda: with_scaling(block(SHAPE), step=None),
    "no parameters": lambda: with_gradient(with_scaling(block(SHAPE), d_scale=None), d_shift=None),
    "only gamma and beta": lambda: with_gradient(with_scaling(block(SHAPE), step=None), dx=None),
    "frozen norm": lambda: with_gradient(scaled_by(ops.ScaleBackward, "scale"), d_shift=None),
    "channel scale": lambda: scaled_by(ops.LearnedScaleBackward, "scale", "x", "d_scale"),
    "only the gate learns": lambda: block(SHAPE)[:5],
    "stored map": lambda: block(SHAPE)[2:-1],
    "residual": lambda: with_residual(block(SHAPE, 4, ops.IDENTITY), RELU),
}  # fmt: skip


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("recomputes", [True, False])
def test_fusing_changes_nothing(name, recomputes):
    unfused = BLOCKS[name]()
    fused = fuse_squeeze_excite(unfused, recomputes)
    left = (ops.Pointwise, ops.PointwiseGradient) if recomputes else ()
    assert not any(isinstance(op, (ops.Broadcast, ops.Reduce, *left)) for op in fused)
    read = {tensor for op in unfused for tensor in op.reads()}
    outputs = [tensor for op in unfused for tensor in op.writes() if tensor not in read]
    found, expected = (
        run_on(CpuBackend("fp64"), each, inputs_of(unfused), outputs) for each in (fused, unfused)
    )
    for tensor in outputs:
        require_close(tensor.name, found[tensor], expected[tensor], 1e-12, 1e-12)


@in_bf16_first
@pytest.mark.parametrize("name", [
    pytest.param(name, marks=() if "batch" in name or name == "residual" else pytest.mark.slow)
    for name in BLOCKS
])  # fmt: skip
def test_cuda_agrees_with_the_cpu(check, name):
    program = fuse_squeeze_excite(BLOCKS[name]())
    check(program, inputs_of(program))


def test_blocks_that_loop_over_several_tiles():
    program = fuse_squeeze_excite(block((7, 15, 15, 64), 6))
    backend = cuda_backend("mma", card=replace(CARD, multiprocessors=1))
    for op in program[1:]:
        launch = calls(op, backend.target)[-1]
        assert launch.grid[1] < launch.arguments[2] or isinstance(op, ops.Excite)
    compare(program, inputs_of(program), on=backend)


def test_sums_have_no_bank_conflicts():
    program = fuse_squeeze_excite(block((2, 8, 8, 64)))
    assert not any(bank_conflicts(program, inputs_of(program)).values())


@pytest.mark.parametrize(
    "targets", [[H100], pytest.param(TARGETS, marks=pytest.mark.slow)], ids=["h100", "all"]
)
def test_no_local_memory(targets):
    shape = 256, 14, 14, 672
    for program in block(shape), with_residual(block(shape, function=ops.IDENTITY), RELU):
        require_registers_only(fuse_squeeze_excite(program)[1:], targets)


@pytest.mark.parametrize("shape", [(256, 112, 112, 32), (64, 56, 56, 144), (64, 7, 7, 1152)])
def test_every_pass_fills_the_gpu(shape):
    for op in fuse_squeeze_excite(block(shape))[1:]:
        assert math.prod(calls(op, H100)[-1].grid) >= H100.multiprocessors
