"""Helpers for the launchers of memory-bound kernels, which give a thread to each pack."""

from cudacnn.kernels.cuda.launch import Argument, Defines, GpuTarget, Launch
from cudacnn.kernels.tensor import Tensor, ceil_div

PACK = 8  # elements in one vectorised access; numbers.cuh's Pack
THREADS = 256


def element_types(target: GpuTarget, **tensors: Tensor | None) -> dict[str, str]:
    """The define X_TYPE for the keyword x, and so on. A missing tensor's type is `Absent`."""
    return {
        f"{name.upper()}_TYPE": target.type_name(tensor) if tensor else "Absent"
        for name, tensor in tensors.items()
    }


def listed(*numbers: int) -> str:
    """The value of a define that fills an array initialiser or a template's argument list."""
    return ",".join(map(str, numbers))


def axis_defines(*triples: tuple[int, ...]) -> dict[str, str]:
    """DEPTH_AXIS lists the depth of each (depth, height, width) triple, and so on."""
    names = ("DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")
    return {name: listed(*numbers) for name, *numbers in zip(names, *triples, strict=True)}


def flat_launch(
    file: str, kernel: str, defines: Defines, count: int, *arguments: Argument
) -> Launch:
    """A one-dimensional launch of at least `count` threads, in blocks of THREADS."""
    grid = (ceil_div(count, THREADS),)
    return Launch(file, kernel, {**defines, "THREADS": THREADS}, grid, (THREADS,), arguments)


def padded_with_none(tensors: tuple[Tensor, ...], count: int) -> tuple[Tensor | None, ...]:
    """Arguments for a kernel that takes `count` pointers, of which the last may be null."""
    return (*tensors, *[None] * (count - len(tensors)))
