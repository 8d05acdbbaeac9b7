"""The defines of the kernels that call max_pooling.cuh's `store_unpooled`."""

from cudacnn.kernels.cuda.common.packs import listed
from cudacnn.kernels.cuda.launch import Define
from cudacnn.kernels.tensor import Tensor


def unpooling_defines(dx: Tensor | None) -> dict[str, Define]:
    """`dx` is the gradient of the pooling's input, or None if the kernel does not unpool."""
    return {"UNPOOLS": bool(dx), "UNPOOLED_PLANE": listed(*dx.shape[2:4] if dx else (2, 2))}
