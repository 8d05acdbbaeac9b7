"""Local response normalisation."""

import pytest

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.launch import calls
from tests.kernels.harness import TARGETS
from tests.kernels.programs import response_norm_of
from tests.kernels.samples import in_bf16_first, normal


@in_bf16_first
@pytest.mark.parametrize(
    ("shape", "size", "k"),
    [((2, 7, 9, 35), 5, 0), ((3, 2, 5, 4, 43), 20, 2), ((2, 3), 9, 1), ((7, 700), 601, 1)],
)
def test_response_norm(check, shape, size, k):
    _, backward = program = response_norm_of(shape, size, k)
    check(program, normal(backward.x, backward.dy))


def test_a_window_wider_than_a_block_is_refused():
    with pytest.raises(TooLarge, match="4001 channels"):
        calls(response_norm_of((1, 5000), 4001)[1], TARGETS[0])
