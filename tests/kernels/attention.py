"""Attention and its gradient as a program, for both back ends' tests."""

from cudacnn.kernels import ops
from tests.kernels.samples import maps, normal, unpadded


def attention_of(images, tokens, heads, size):
    """The program and its random inputs."""
    qkv, d_qkv = (maps(name, (images, tokens, 3 * heads * size)) for name in ("qkv", "d_qkv"))
    y, dy = (maps(name, (images, tokens, heads * size)) for name in ("y", "dy"))
    given = qkv, y, unpadded("logsumexp", (images, heads, tokens)), heads
    return [ops.Attention(*given), ops.AttentionGradient(*given, dy, d_qkv)], normal(qkv, dy)
