"""Each architecture's peak arithmetic, from NVIDIA's descriptions of them."""

from typing import NamedTuple


class Peaks(NamedTuple):
    """FLOPs per SM per cycle. Tensor cores take 16-bit operands and accumulate in fp32."""

    fp32: int
    tensor_cores: int  # the data sheet's figure; GeForce cards reach half of it
    mma_sync: int  # what tile selection assumes: the GeForce rate where there are such cards


# By compute capability. Blackwell's data-centre cards reach their peak only through tcgen05.
PEAKS = {
    75: Peaks(128, 1024, 1024),  # tiles are chosen for the T4
    80: Peaks(128, 2048, 2048),
    90: Peaks(256, 4096, 4096),
    100: Peaks(256, 8192, 4096),
    103: Peaks(256, 8192, 4096),
}
OTHERS = Peaks(256, 1024, 512)  # sm_86, sm_89 and sm_120


def peaks(capability: int) -> Peaks:
    return PEAKS.get(capability, OTHERS)
