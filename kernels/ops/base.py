"""The base of all operations. Each lists what it reads and writes, so analyses can be generic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import ClassVar

from cudacnn.kernels.tensor import Arena, Tensor


@dataclass(frozen=True, eq=False)
class Op:
    """WRITES names the fields that an operation writes or updates in place. It reads the others.

    An operation in a field of another is fused into it, and runs on the outer one's result.
    """

    WRITES: ClassVar[tuple[str, ...]] = ()

    def writes(self) -> list[Tensor]:
        own = [tensor for name in self.WRITES for tensor in _tensors(getattr(self, name))]
        inner = (value for value in vars(self).values() if isinstance(value, Op))
        return own + [tensor for op in inner for tensor in op.writes()]

    def reads(self) -> list[Tensor]:
        written = set(self.writes())
        return [tensor for tensor in dict.fromkeys(_tensors(self)) if tensor not in written]


Program = Sequence[Op]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Arena):
        yield from value.parts
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors(getattr(value, field.name))
