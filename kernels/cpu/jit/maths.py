"""Elementary functions. Those that networks spend time in are vectorised for float32.

The others, and all in float64, call the C library for each lane.
"""

import math
from collections.abc import Sequence

from cudacnn.kernels.cpu.jit.simd import lane, with_lane
from cudacnn.kernels.cpu.jit.values import (
    Value,
    call,
    clamp,
    constant,
    lanes,
    mangled,
    maximum,
    where,
)

# Adding this to a float32 rounds it to an integer, and leaves that plus 127 in the lowest bits.
ROUNDER = 1.5 * 2**23 + 127
LN2_HIGH = 355 / 512  # so few bits that its product with any exponent is exact
ONE_BITS, SQRT_HALF_BITS = 0x3F800000, 0x3F3504F3
# The minimax polynomial for 2^x - 1 where |x| <= 1/2, to within 1e-7 of 2^x.
EXP2_SERIES = 0.69314698, 0.24022242, 0.055507337, 0.0096715128, 0.0013264727
# Abramowitz and Stegun's formula 26.2.17 for the normal distribution, to within 7.5e-8.
TAIL_RATE, TAIL_SERIES = (
    0.2316419,
    (0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429),
)


def _intrinsic(name: str, x: Value) -> Value:
    return call(f"llvm.{name}.{mangled(x)}", x, x)


def absolute(x: Value) -> Value:
    return _intrinsic("fabs", x)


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
    remainder = x - exponent * LN2_HIGH - exponent * (math.log(2) - LN2_HIGH)
    return _power_of_two(rounded), _polynomial(
        remainder, [1 / math.factorial(n) for n in range(1, 7)]
    )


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


def normal_density(x: Value) -> Value:
    """In float32 its error is small beside its peak, though not beside its value far out."""
    if x.element == "double":
        return exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    exponent = maximum(x * x * (-0.5 * math.log2(math.e)), -127)
    rounded = exponent + ROUNDER
    fraction, peak = exponent - (rounded - ROUNDER), (2 * math.pi) ** -0.5
    return _power_of_two(rounded) * (_polynomial(fraction, [peak * c for c in EXP2_SERIES]) + peak)


def normal_cdf(x: Value) -> Value:
    if x.element == "double":
        return 0.5 * from_c_library("erfc", x * -math.sqrt(0.5))
    tail = _polynomial(1 / (1 + TAIL_RATE * absolute(x)), TAIL_SERIES) * normal_density(x)
    return where(x < 0, tail, 1 - tail)
