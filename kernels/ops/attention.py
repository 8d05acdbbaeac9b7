"""Multi-head self-attention among the positions of each image, which are its tokens.

The channels of `qkv` are the queries of every head, then their keys, then their values. Those of y
are each head's result in turn. If y has fewer positions, only that many of the first tokens are
queries. `logsumexp` is N x heads x queries.
"""

import math

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.tensor import Tensor

HEAD_MULTIPLE, LARGEST_HEAD = 8, 128  # in channels: a 16-byte copy, and what registers can hold


class AttentionPass(Op, frozen=True):
    qkv: Tensor
    y: Tensor
    logsumexp: Tensor | None
    heads: int

    @property
    def tokens(self) -> int:
        return math.prod(self.qkv.shape[1:4])

    @property
    def queries(self) -> int:
        return math.prod(self.y.shape[1:4])

    @property
    def head_size(self) -> int:
        return self.y.channels // self.heads

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_size)

    @property
    def product_flops(self) -> int:
        """The FLOPs of one matrix product, such as q k^T, over all heads and images."""
        return 2 * self.y.size * self.tokens


class Attention(AttentionPass, frozen=True):
    """y = softmax(s) v, where the scores s are scale * q k^T.

    `logsumexp` is the log of the softmax's denominator, which the gradient needs.
    """

    WRITES = ("y", "logsumexp")


class AttentionGradient(AttentionPass, frozen=True):
    """Recomputes the probabilities p = exp(s - logsumexp), which are never stored. Then

    ds = p * (dy v^T - delta), where delta is each token's dot product of dy and y
    dq = scale * ds k,  dk = scale * ds^T q,  dv = p^T dy
    """

    WRITES = ("d_qkv",)
    logsumexp: Tensor
    dy: Tensor
    d_qkv: Tensor
