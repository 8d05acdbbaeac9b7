"""What kernels are compiled for: a processor's vector unit, and a floating-point type."""

import functools

import numpy as np
from msgspec import Struct

from cudacnn.kernels.tensor import ceil_div

SEPARATE_ADDERS = "znver3", "znver4", "znver5"  # LLVM's names


class CpuTarget(Struct, frozen=True):
    real: np.dtype
    vector_bytes: int
    registers: int  # vector registers
    has_separate_adders: bool = False  # which work while both FMA units do, in AVX2
    int16_gradients: bool = False  # whether large dgrads and wgrads round their operands

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.real.itemsize

    @property
    def has_masks(self) -> bool:
        """Only with AVX-512 is a masked store as cheap as a plain one."""
        return self.vector_bytes == 64

    def whole_vectors(self, count: int) -> int:
        """`count` elements, rounded up to a multiple of the lanes."""
        return ceil_div(count, self.lanes) * self.lanes


@functools.cache
def processor() -> tuple[str, str, str]:
    """This machine's LLVM triple, processor name and features."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def host_target(real: np.dtype, may_round: bool = False) -> CpuTarget:
    triple, name, listed = processor()
    features = set(listed.split(","))
    if "+avx512bw" in features:
        return CpuTarget(real, 64, 32)
    if triple.startswith("x86") and {"+avx2", "+fma"} <= features:
        is_zen = name in SEPARATE_ADDERS
        has_fast_int16 = is_zen or "+avxvnni" in features  # some older cores have one multiplier
        return CpuTarget(real, 32, 16, is_zen, may_round and has_fast_int16)
    if triple.startswith("x86"):
        return CpuTarget(real, 32 if "+avx" in features else 16, 16)
    return CpuTarget(real, 16, 32)
