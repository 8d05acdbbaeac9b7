"""Loops and branches that happen when a kernel runs.

Python's own `for` and `if` act once, while the kernel is traced: they unroll and specialise it.
"""

import contextlib
import itertools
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

CHAINS = 4  # that are interleaved at a time; more were no quicker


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


def interleaved(results: Iterator[Value]) -> list[Value]:
    """Evaluates a generator of independent results, and lets their instructions take turns.

    The processor looks too few instructions ahead to overlap long chains that follow one another.
    The code of each result must have no branch.
    """
    lines, values = TRACING.get().lines, []
    edges = [len(lines)]
    for value in results:
        values.append(value)
        edges.append(len(lines))
    chains = [lines[start:stop] for start, stop in itertools.pairwise(edges)]
    groups = (chains[i : i + CHAINS] for i in range(0, len(chains), CHAINS))
    turns = (turn for group in groups for turn in itertools.zip_longest(*group))
    lines[edges[0] :] = [line for turn in turns for line in turn if line]
    return values


def leave(result: Int) -> None:
    """Returns from the kernel."""
    statement(f"ret {constant(result)}")
    statement(f"{_label()}:")
