"""Small operations for testing the CUDA runtime apart from the product's kernels."""

from pathlib import Path

from cudacnn.kernels.cuda.launch import Launch, calls, stored_size
from cudacnn.kernels.ops import Op
from cudacnn.kernels.tensor import Real, Tensor, ceil_div


class Given(Op, frozen=True):
    """Runs the calls that it is given."""

    WRITES = ("outputs",)
    inputs: tuple
    outputs: tuple
    calls: list


@calls.register
def _(op: Given, target):
    return op.calls


def vector(name, length=64, **options):
    return Tensor(name, (length,), Real.FULL, **options)


def add(a, b, y, waits=True):
    """y = a + 2 b, where each repeats to the length of y."""
    sizes = {"A_SIZE": stored_size(a), "B_SIZE": stored_size(b), "Y_SIZE": stored_size(y)}
    defines = sizes | {"WAITS": waits}
    file, grid = str(Path(__file__).with_suffix(".cu")), (ceil_div(stored_size(y), 64),)
    return Given((a, b), (y,), [Launch(file, "add", defines, grid, (64,), (a, b, y), flops=7)])
