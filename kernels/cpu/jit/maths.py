"""Elementary functions. Those that networks spend time in are vectorised for float32.

The others, and all in float64, call the C library for each lane.
"""

import math
from collections.abc import Sequence

from cudacnn.kernels.cpu.jit.simd import lane, with_lane
from cudacnn.kernels.cpu.jit.values import (
    Operand,
    Value,
    call,
    clamp,
    constant,
    lanes,
    mangled,
    maximum,
    minimum,
    where,
)

# Adding this to a float32 rounds it to an integer, and leaves that plus 127 in the lowest bits.
ROUNDER = 1.5 * 2**23 + 127
ONE_BITS, SQRT_HALF_BITS = 0x3F800000, 0x3F3504F3
# The minimax polynomial for exp(x) - 1 where |x| <= log(2) / 2, to within 2e-7 of exp(x).
EXP_SERIES = 1, 0.499994025, 0.16666831, 0.0418725946, 0.00833808107
# The normal distribution's tail is 1 / q(x)^8 to within 6e-8, where q is this minimax polynomial.
TAIL_SERIES = (
    0.108761363, 0.0488251336, 9.41586494e-3, 1.00889266e-3,
    1.63710734e-4, 9.02255197e-5, -1.50761407e-5, 2.94665142e-6,
)  # fmt: skip
TAIL_END = 12  # the tail is negligible there, and q(x)^8 has not overflowed


def _intrinsic(name: str, x: Value) -> Value:
    return call(f"llvm.{name}.{mangled(x)}", x, x)


def absolute(x: Value) -> Value:
    return _intrinsic("fabs", x)


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a * b + c. Where c is a product too, the operators would leave LLVM to fuse either one."""
    return call(f"llvm.fmuladd.{mangled(c)}", c, a, b, c)


def floor(x: Value) -> Value:
    return _intrinsic("floor", x)


def rint(x: Value) -> Value:
    return _intrinsic("rint", x)


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def from_c_library(name: str, x: Value) -> Value:
    """The function of that name, computed in float64."""
    if not x.is_vector:
        return call(name, constant(0, "double"), x.to("double")).to(x.element)
    for number in range(lanes()):
        x = with_lane(x, number, from_c_library(name, lane(x, number)))
    return x


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With no constant term: the first coefficient is that of x."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _power_of_two(rounded: Value) -> Value:
    """Two to the power of an exponent to which ROUNDER was added."""
    return (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "float")


def _exp_factors(x: Value) -> tuple[Value, Value]:
    """A power of two p and a small e, such that exp(x) = p * (1 + e), in float32."""
    x = clamp(x, -88, 89)  # where p becomes 0 and infinity
    rounded = x * math.log2(math.e) + ROUNDER
    exponent = rounded - ROUNDER
    return _power_of_two(rounded), _polynomial(x - exponent * math.log(2), EXP_SERIES)


def exp(x: Value) -> Value:
    if x.element == "double":
        return from_c_library("exp", x)
    power, excess = _exp_factors(x)
    return power * (excess + 1)


def log(x: Value) -> Value:
    if x.element == "double":
        return from_c_library("log", x)
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**23, x).cast("bitcast", "i32")
    # x = 2^exponent * m with m near 1, and log(m) = 2 artanh((m - 1) / (m + 1)).
    field = (bits + (ONE_BITS - SQRT_HALF_BITS)) >> 23
    m = (bits - (field << 23) + ONE_BITS).cast("bitcast", "float")
    exponent = field.to("float") - where(is_subnormal, 150.0, 127)
    s = (m - 1) / (m + 1)
    result = exponent * math.log(2) + 2 * (s + s * _polynomial(s * s, [1 / 3, 1 / 5, 1 / 7, 1 / 9]))
    unusual = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, unusual)


def tanh(x: Value) -> Value:
    if x.element == "double":
        return from_c_library("tanh", x)
    power, excess = _exp_factors(2 * clamp(x, -10, 10))
    expm1 = power * excess + (power - 1)  # unlike exp(2x) - 1, exact near 0
    return expm1 / (expm1 + 2)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _times_tail(factor: Operand, distance: Value) -> Value:
    """`factor` times the chance that a normal variable exceeds a distance of up to TAIL_END."""
    if distance.element == "double":
        return factor * 0.5 * from_c_library("erfc", distance * math.sqrt(0.5))
    q = _polynomial(distance, TAIL_SERIES) + 2 ** (1 / 8)
    for _ in range(3):
        q *= q
    return factor / q


def gelu(x: Value) -> Value:
    distance = minimum(absolute(x), TAIL_END)
    return maximum(x, 0) - _times_tail(distance, distance)


def gelu_slope(x: Value) -> Value:
    distance = minimum(absolute(x), TAIL_END)
    density = exp(-0.5 * distance * distance - math.log(2 * math.pi) / 2)
    on_the_left = _times_tail(1, distance) - distance * density
    return where(x < 0, on_the_left, 1 - on_the_left)
