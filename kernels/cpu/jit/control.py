"""Loops and branches that happen when a kernel runs.

Python's own `for` and `if` act once, while the kernel is traced: they unroll and specialise it.
"""

import contextlib
from collections.abc import Iterator

from cudacnn.kernels.cpu.jit.values import (
    TRACING,
    Int,
    Value,
    Variable,
    constant,
    lanes,
    statement,
)


def _label() -> str:
    return f"block{len(TRACING.get().lines)}"


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    label = _label()
    statement(f"br {constant(condition)}, label %{label}.then, label %{label}.end")
    statement(f"{label}.then:")
    yield
    statement(f"br label %{label}.end")
    statement(f"{label}.end:")


def loop_while(variable: Variable, below: Int) -> Iterator[Value]:
    """Yields the variable's value. The body is traced once, so it must not `break`."""
    label = _label()
    statement(f"br label %{label}")
    statement(f"{label}:")
    value = variable.value
    statement(f"br {value < below}, label %{label}.body, label %{label}.end")
    statement(f"{label}.body:")
    yield value
    statement(f"br label %{label}")
    statement(f"{label}.end:")


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
    """Like `range`, with a positive step."""
    start, stop = (0, start) if stop is None else (start, stop)
    counter = Variable(start)
    for index in loop_while(counter, below=stop):
        yield index
        counter.value = index + step


def vectors(count: Int) -> Iterator[Value]:
    """Loops over `count` elements, a vector at a time."""
    return loop(0, count, lanes())


def leave(result: Int) -> None:
    """Returns from the kernel."""
    statement(f"ret {constant(result)}")
    statement(f"{_label()}:")
