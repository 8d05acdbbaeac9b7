"""The hash of `kernels.random`, inside a kernel."""

from cudacnn.kernels.cpu.jit.values import Int, Value, constant
from cudacnn.kernels.random import GOLDEN


def uniform(key: Value, *counters: Int) -> Value:
    """In float32."""
    bits = key.to("i32")
    for counter in counters:
        bits ^= (constant(counter).to("i32") + 1) * int(GOLDEN)
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15)) * 0x846CA68B
        bits ^= bits >> 16
    return (bits >> 8).to("float") * 2**-24
