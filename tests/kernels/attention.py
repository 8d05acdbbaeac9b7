"""Attention and its gradient as a program, for both back ends' tests."""

from cudacnn.kernels import ops
from tests.kernels.samples import maps, normal, unpadded


def attention_of(images, tokens, heads, size, queries=None):
    """The program and its random inputs."""
    queries = queries or tokens
    qkv, d_qkv = (maps(name, (images, tokens, 3 * heads * size)) for name in ("qkv", "d_qkv"))
    y, dy = (maps(name, (images, queries, heads * size)) for name in ("y", "dy"))
    given = qkv, y, unpadded("logsumexp", (images, heads, queries)), heads
    return [ops.Attention(*given), ops.AttentionGradient(*given, dy, d_qkv)], normal(qkv, dy)
