"""Attention in float32 against PyTorch, with each processor's vectors."""

import pytest
import torch

from tests.kernels.attention import attention_of
from tests.kernels.cpu.running import VECTOR_UNITS, assert_close, backend_for, run_program


@pytest.mark.parametrize("unit", VECTOR_UNITS)
@pytest.mark.parametrize(
    "shape", [(2, 149, 2, 64), (3, 1, 2, 8), (1, 21, 3, 72), (2, 37, 2, 24, 1)], ids=str
)
def test_agrees_with_pytorch(shape, unit):
    (images, tokens, heads, size), (program, inputs) = shape[:4], attention_of(*shape)
    op = program[1]
    inputs[op.qkv][..., [0, heads * size]] = 30  # which takes the first head past exp's range
    results = run_program(program, inputs, backend_for(unit=unit, threads=2))
    qkv = torch.tensor(inputs[op.qkv], requires_grad=True)
    q, k, v = qkv.reshape(images, tokens, 3, heads, size).permute(2, 0, 3, 1, 4)
    y = torch.nn.functional.scaled_dot_product_attention(q[:, :, : op.queries], k, v).transpose(
        1, 2
    )
    y.backward(torch.tensor(inputs[op.dy]).reshape(y.shape))
    assert_close(results[op.y], y.detach().numpy(), 1e-4)
    assert_close(results[op.d_qkv], qkv.grad.numpy(), 3e-4)
