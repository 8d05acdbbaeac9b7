"""What the launchers of memory-bound kernels share: element types, and a thread for each pack."""

from cudacnn.kernels.cuda.launch import Argument, Defines, GpuTarget, Launch, ceil_div
from cudacnn.kernels.tensor import Tensor

PACK = 8  # the elements of numbers.cuh's Pack
THREADS = 256


def element_types(target: GpuTarget, **tensors: Tensor | None) -> dict[str, str]:
    """X_TYPE for x, and so on."""
    return {
        f"{name.upper()}_TYPE": target.type_name(tensor) if tensor else "Absent"
        for name, tensor in tensors.items()
    }


def listed(*numbers: int) -> str:
    """A define that fills an array, or a template's arguments."""
    return ",".join(map(str, numbers))


def axis_defines(*triples: tuple[int, ...]) -> dict[str, str]:
    """DEPTH_AXIS lists the first number of each triple, and so on."""
    names = ("DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS")
    return {name: listed(*numbers) for name, *numbers in zip(names, *triples, strict=True)}


def flat_launch(
    file: str, kernel: str, defines: Defines, count: int, *arguments: Argument
) -> Launch:
    """At least `count` threads, in blocks of THREADS."""
    grid = (ceil_div(count, THREADS),)
    return Launch(file, kernel, {**defines, "THREADS": THREADS}, grid, (THREADS,), arguments)


def filled(tensors: tuple[Tensor, ...], count: int) -> tuple[Tensor | None, ...]:
    """For a kernel that takes `count` pointers."""
    return (*tensors, *[None] * (count - len(tensors)))
