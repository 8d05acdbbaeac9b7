"""The scalars, vectors and pointers of a kernel. Operating on them appends LLVM IR to a function.

A scalar is a 64-bit integer or the target's real type, unless it has been converted. A vector has
the target's number of lanes, whatever its element type. Scalars and Python numbers broadcast.
Products and sums may fuse into FMAs; in all else, floating point follows IEEE 754.
"""

import struct
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct, field

from cudacnn.kernels.cpu.jit.target import CpuTarget

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
FLOATS = ("float", "double")


class FunctionText(Struct):
    """The function that is being traced."""

    target: CpuTarget
    declarations: dict[str, None] = field(default_factory=dict)
    allocations: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


TRACING: ContextVar[FunctionText] = ContextVar("function")


def lanes() -> int:
    return TRACING.get().target.lanes


def real() -> str:
    return element_of(TRACING.get().target.real)


def element_of(dtype: np.dtype) -> str:
    return FLOATS[dtype.itemsize == 8] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def statement(text: str) -> None:
    TRACING.get().lines.append(text)


def instruction(text: str) -> str:
    """Returns the name of the result."""
    lines = TRACING.get().lines
    lines.append(f"%v{len(lines)} = {text}")
    return f"%v{len(lines) - 1}"


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> "Operator":
    def apply(self: "Value", other: "Operand") -> "Value":
        a, b = unify(other, self) if reflected else unify(self, other)
        opcode = on_floats if a.element in FLOATS else on_integers
        element = "i1" if "cmp" in opcode else a.element
        return Value(instruction(f"{opcode} {a}, {b.name}"), element, a.is_vector)

    return apply


class Value:
    """`//`, `%` and `>>` are unsigned. With NaN, every comparison but `!=` is false."""

    def __init__(self, name: str, element: str, is_vector: bool = False) -> None:
        self.name, self.element, self.is_vector = name, element, is_vector

    @property
    def type(self) -> str:
        return f"<{lanes()} x {self.element}>" if self.is_vector else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `where`")

    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__ = _operator("sub", "fsub contract")
    __rsub__ = _operator("sub", "fsub contract", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("udiv")
    __rfloordiv__ = _operator("udiv", reflected=True)
    __mod__ = _operator("urem")
    __rmod__ = _operator("urem", reflected=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    __eq__ = _operator("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _operator("icmp ne", "fcmp une")  # type: ignore[assignment]
    is_index_below = _operator("icmp ult")  # 0 <= self < other

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ -1

    def is_nan(self) -> "Value":
        return self != self

    def to(self, element: str) -> "Value":
        """Converts the number. Integers of under 32 bits are unsigned."""
        if element == self.element:
            return self
        wider, signed = BITS[element] > BITS[self.element], BITS[self.element] >= 32
        if self.element in FLOATS:
            opcode = "fptosi" if element not in FLOATS else "fpext" if wider else "fptrunc"
        elif element in FLOATS:
            opcode = "sitofp" if signed else "uitofp"
        else:
            opcode = "trunc" if not wider else "sext" if signed else "zext"
        return self.cast(opcode, element)

    def cast(self, opcode: str, element: str) -> "Value":
        result = Value("", element, self.is_vector)
        result.name = instruction(f"{opcode} {self} to {result.type}")
        return result

    def broadcast(self) -> "Value":
        if self.is_vector:
            return self
        vector = Value("poison", self.element, True)
        first = instruction(f"insertelement {vector}, {self}, i32 0")
        indices = f"<{lanes()} x i32> zeroinitializer"
        vector.name = instruction(f"shufflevector {vector.type} {first}, {vector}, {indices}")
        return vector


Int: TypeAlias = Value | int
Size = TypeVar("Size", int, Value)  # known on the host, or in a kernel
Operand: TypeAlias = Value | float
Operator: TypeAlias = Callable[[Value, Operand], Value]


def constant(number: Operand, element: str = "", is_vector: bool = False) -> Value:
    """By default an int becomes a 64-bit integer, and a float the real type."""
    if isinstance(number, Value):
        return number.broadcast() if is_vector else number
    element = element or ("i1" if isinstance(number, bool) else "i64")
    element = real() if element == "i64" and isinstance(number, float) else element
    if element in FLOATS:
        rounded = float(np.float32(number)) if element == "float" else number
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = str(int(number) % (1 << BITS[element]))
    return Value(f"splat ({element} {text})" if is_vector else text, element, is_vector)


def unify(*operands: Operand) -> list[Value]:
    """The operands, in one type."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    elements = {value.element for value in values} or {constant(operands[0]).element}
    if len(elements) > 1:
        raise TypeError(f"cannot mix {sorted(elements)}")
    element, is_vector = elements.pop(), any(value.is_vector for value in values)
    return [constant(operand, element, is_vector) for operand in operands]


def where(condition: Value | bool, yes: Operand, no: Operand) -> Value:
    mask = constant(condition)
    a, b = (constant(value, is_vector=mask.is_vector) for value in unify(yes, no))
    return Value(instruction(f"select {mask}, {a}, {b}"), a.element, a.is_vector)


def minimum(a: Operand, b: Operand) -> Value:
    """`a` where either is NaN."""
    a, b = unify(a, b)
    return where(b < a, b, a)


def maximum(a: Operand, b: Operand) -> Value:
    """`a` where either is NaN."""
    a, b = unify(a, b)
    return where(b > a, b, a)


def clamp(x: Operand, lowest: Operand, highest: Operand) -> Value:
    return minimum(maximum(x, lowest), highest)


def inside(index: Int, size: Int) -> Value:
    return constant(index).is_index_below(size)


def call(function: str, result: Value | None, *arguments: Value) -> Value:
    """Calls an LLVM intrinsic or the C library. It returns the type of `result`, or nothing."""
    result = result if result is not None else Value("", "void")
    types = ", ".join(argument.type for argument in arguments)
    TRACING.get().declarations[f"declare {result.type} @{function}({types})"] = None
    text = f"call {result.type} @{function}({', '.join(map(str, arguments))})"
    if result.element == "void":
        statement(text)
        return result
    return Value(instruction(text), result.element, result.is_vector)


def mangled(value: Value) -> str:
    """A value's type, as the names of overloaded intrinsics spell it."""
    element = f"f{BITS[value.element]}" if value.element in FLOATS else value.element
    return f"v{lanes()}{element}" if value.is_vector else element


class Variable:
    """A value that changes from one iteration of a loop to the next. LLVM gives it a register."""

    def __init__(self, initial: Operand) -> None:
        self._like = constant(initial)
        allocations = TRACING.get().allocations
        self._slot = f"%slot{len(allocations)}"
        allocations.append(f"{self._slot} = alloca {self._like.type}")
        self.value = self._like

    @property
    def value(self) -> Value:
        like = self._like
        return Value(
            instruction(f"load {like.type}, ptr {self._slot}"), like.element, like.is_vector
        )

    @value.setter
    def value(self, value: Value) -> None:
        statement(f"store {unify(value, self._like)[0]}, ptr {self._slot}")

    def __iadd__(self, term: Operand) -> Self:
        self.value = self.value + term
        return self
