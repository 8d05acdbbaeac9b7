"""Updates very large weights during the backward pass, which a GPU then runs alongside."""

from typing import Any

from msgspec.structs import asdict, replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Arena, ArenaPart

LARGE = 1 << 22  # elements, whose update takes an H100 over 30 us


def update_early(program: list[ops.Op]) -> list[ops.Op]:
    """Splits each large parameter off the `Update` that ends a step, and moves it up.

    It follows the last operation that uses its tensors. With clipping or loss scaling, that one
    needs every gradient, so nothing overlaps. The last update still takes every average.
    """
    *earlier, update = program
    assert isinstance(update, ops.Update)
    rules = list(update.rules)
    for index, value in enumerate(update.values.parts):
        if value.size >= LARGE and rules[index].kind != "none":
            early, rules[index] = _of_one_part(update, index), ops.Rule()
            tensors = {*early.gradients.parts, *early.writes()}
            uses = (i for i, op in enumerate(earlier) if tensors & {*op.reads(), *op.writes()})
            earlier.insert(max(uses) + 1, early)
    return [*earlier, replace(update, rules=tuple(rules))]


def _of_one_part(update: ops.Update, index: int) -> ops.Update:
    arenas = ((name, each) for name, each in asdict(update).items() if isinstance(each, Arena))
    fields: dict[str, Any] = {name: ArenaPart(arena.parts[index]) for name, arena in arenas}
    return replace(update, **fields | {"rules": (update.rules[index],), "average": None})
