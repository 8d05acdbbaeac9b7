"""Finds small operations that between them launch all that the recipes launch on a GPU.

The recipes are planned at their real sizes, to see which kernels, tiles and options they get. Tiles
are chosen to fill the GPU, so a smaller batch usually gets the same tile when it is planned for
proportionally fewer SMs. The kernel then runs unchanged, on a smaller grid.
"""

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from cudacnn.config import Config, load_config, recipe_names
from cudacnn.data.synthetic import dataset_like
from cudacnn.kernels.backend import Precision
from cudacnn.kernels.cuda.launch import GpuTarget, Launch
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.kernels.ops import Op, multiply_flops
from cudacnn.kernels.tensor import Arena, Real
from cudacnn.training.step.engine import Engine

TILE_DEFINES = {"tile": "TILE_", "warps": "WARPS_", "stages": "STAGES"}  # by how names start
FLOPS_AN_ELEMENT = 100  # what the CPU could multiply in the time that it spends on an element

Feature = tuple[str, ...]


class Case(Struct, frozen=True):
    """One operation to check, on kernels that are planned for `target`."""

    recipe: str
    op: Op
    target: GpuTarget
    producers: list[Op]  # of inputs that cannot be drawn at random, such as argmax indices

    @classmethod
    def of(cls, recipe: str, op: Op, program: list[Op], target: GpuTarget) -> "Case":
        """Copies the operation out of its program, so that it needs memory only for itself."""
        special = {tensor for tensor in op.reads() if not isinstance(tensor.dtype, Real)}
        producers = [
            earlier
            for earlier in program[: program.index(op)]
            if any(tensor in special and not tensor.persistent for tensor in earlier.writes())
        ]
        tensors = [tensor for each in (*producers, op) for tensor in each.reads() + each.writes()]
        sweeps_an_arena = any(isinstance(field, Arena) for field in astuple(op))
        copies = {id(t): dataclasses.replace(t, persistent=True, arena=None) for t in tensors}
        *producers, op = copy.deepcopy([*producers, op], None if sweeps_an_arena else copies)
        return cls(recipe, op, target, producers)


def launches(op: Op, target: GpuTarget) -> list[Launch]:
    return [call for task in lower([op], target) for call in task.calls if isinstance(call, Launch)]


def tile_of(launch: Launch) -> str:
    """Describes a kernel's tile, as "tile 128x64x32 warps 2x2 stages 4", if it has one."""
    sizes = {
        word: "x".join(str(v) for name, v in launch.defines.items() if name.startswith(start))
        for word, start in TILE_DEFINES.items()
    }
    return " ".join(f"{word} {size}" for word, size in sizes.items() if size)


def features(op: Op, target: GpuTarget) -> set[Feature]:
    """Each kernel with its tile, with each flag that is on, and with each optional argument.

    The last two tell apart such paths as an epilogue's parts, and split-K's reduction.
    """
    found: set[Feature] = set()
    for launch in launches(op, target):
        parts = [tile_of(launch), *(name for name, on in launch.settings.items() if on is True)]
        parts += [f"argument {i}" for i, given in enumerate(launch.arguments) if given is not None]
        found |= {(type(op).__name__, launch.kernel, part) for part in parts}
    return found


def cost(op: Op) -> int:
    """The FLOPs that the operation takes on the reference."""
    return multiply_flops(op) + FLOPS_AN_ELEMENT * sum(t.size for t in op.reads() + op.writes())


def shipped_recipes() -> dict[str, Config]:
    return {name: load_config(name) for name in recipe_names()}


def planned_ops(config: Config, precision: Precision, batch: int) -> list[Op]:
    """The operations of training and of evaluation, even without a validation split."""
    config = replace(
        config,
        data=config.data.model_copy(update={"validation": config.data.validation or 0.1}),
        train=config.train.model_copy(update={"batch_size": batch}),
    )
    engine = Engine(config, dataset_like(config.data), precision, streams=False)
    return [op for program in engine.programs for op in program]


def covering_cases(
    recipes: Mapping[str, Config], target: GpuTarget, precision: Precision, done: Iterable[Op] = ()
) -> list[Case]:
    """Adds cases, cheapest first, until they and `done` have every feature of the recipes.

    The search cannot fail, since its last resort is the recipe's own operation at full size.
    """

    @functools.cache
    def plan(recipe: str, batch: int) -> list[Op]:
        return planned_ops(recipes[recipe], precision, batch)

    wanted: dict[str, tuple[str, Op, set[Feature]]] = {}
    for recipe, config in recipes.items():
        for op in plan(recipe, config.train.batch_size):
            if (key := _form(op)) not in wanted:
                wanted[key] = recipe, op, features(op, target)
    missing = set[Feature]().union(*(its_own for _, _, its_own in wanted.values()))
    missing.difference_update(*(features(op, target) for op in done))

    options = [
        (cost(op) * batch / full, recipe, op, its_own, batch, batch / full)
        for recipe, op, its_own in wanted.values()
        for full in [recipes[recipe].train.batch_size]
        for batch in _batches(full)
    ]
    cases = []
    for _, recipe, op, its_own, batch, share in sorted(options, key=lambda option: option[0]):
        if not its_own & missing:
            continue
        program = plan(recipe, batch)
        for small in sorted((each for each in program if _name(each) == _name(op)), key=cost):
            for smaller in _smaller_targets(target, share):
                if (gained := features(small, smaller)) & missing:
                    cases.append(Case.of(recipe, small, program, smaller))
                    missing -= gained
    return cases


def _name(op: Op) -> tuple[str, ...]:
    """Identifies an operation in a plan of any batch size."""
    return type(op).__name__, *(tensor.name for tensor in op.writes())


def _form(op: Op) -> str:
    """A key that operations share if only their tensors' names differ, as in repeated blocks."""
    return re.sub(r"name='[^']*'", "", repr(op))


def _batches(full: int) -> list[int]:
    """2, 4, 8 and so on, and then the recipe's own."""
    return sorted({min(2 << n, full) for n in range(full.bit_length())})


def _smaller_targets(target: GpuTarget, share: float) -> list[GpuTarget]:
    """The GPU itself, and GPUs with about that share of its SMs, at first as a power of two."""
    exact = math.ceil(share * target.multiprocessors)
    near = 2 ** round(math.log2(max(share * target.multiprocessors, 1)))
    counts = [n for n in dict.fromkeys((2 * near, near, exact)) if n < target.multiprocessors]
    return [target, *(replace(target, multiprocessors=count) for count in counts)]
