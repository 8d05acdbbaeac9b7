"""Operations across the lanes of vectors."""

from collections.abc import Callable, Iterable, Sequence

from cudacnn.kernels.cpu.jit.values import (
    Int,
    Value,
    call,
    constant,
    instruction,
    lanes,
    mangled,
    minimum,
    real,
)


def splat(number: float) -> Value:
    """A vector of the real type."""
    return constant(number, real(), is_vector=True)


def _integers(numbers: Iterable[int]) -> Value:
    return Value(f"<{', '.join(f'i32 {number}' for number in numbers)}>", "i32", True)


def lane_numbers() -> Value:
    """0, 1, 2 and so on, as 32-bit integers."""
    return _integers(range(lanes()))


def lanes_below(count: Int) -> Value:
    return lane_numbers() < minimum(count, lanes()).to("i32")


def lane(vector: Value, number: Int) -> Value:
    return Value(instruction(f"extractelement {vector}, {constant(number)}"), vector.element)


def with_lane(vector: Value, number: Int, scalar: Value) -> Value:
    changed = instruction(f"insertelement {vector}, {scalar}, {constant(number)}")
    return Value(changed, vector.element, True)


def any_lane(mask: Value) -> Value:
    return call(f"llvm.vector.reduce.or.{mangled(mask)}", constant(False), mask)


def _shuffle(a: Value, b: Value, order: Iterable[int]) -> Value:
    return Value(instruction(f"shufflevector {a}, {b}, {_integers(order)}"), a.element, True)


def swap_lanes(vector: Value, distance: int) -> Value:
    """Exchanges the lanes that are `distance` apart, which is a power of two."""
    return _shuffle(vector, vector, (number ^ distance for number in range(lanes())))


def across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduces a vector to a scalar."""
    distance = lanes()
    while distance := distance // 2:
        vector = combine(vector, swap_lanes(vector, distance))
    return lane(vector, 0)


def transpose(rows: Sequence[Value]) -> Sequence[Value]:
    """Transposes a square matrix, by exchanging ever larger blocks across the diagonal."""
    rows, count, size = list(rows), lanes(), 1
    while size < count:
        upper = [count + i - size if i & size else i for i in range(count)]
        for i in (i for i in range(count) if not i & size):
            a, b = rows[i], rows[i + size]
            rows[i], rows[i + size] = (
                _shuffle(a, b, upper),
                _shuffle(a, b, (j + size for j in upper)),
            )
        size *= 2
    return rows
