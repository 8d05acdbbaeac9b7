"""The base of all operations. Each lists what it reads and writes, so analyses can be generic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

from cudacnn.kernels.ops.window import Window
from cudacnn.kernels.tensor import Arena, Tensor

WITHOUT_TENSORS = frozenset({type(None), bool, int, float, str, Window})  # the commonest fields


@dataclass(frozen=True, eq=False)
class Op:
    """WRITES names the fields that an operation writes or updates in place. It reads the others.

    An operation in a field of another is fused into it, and runs on the outer one's result.
    """

    WRITES: ClassVar[tuple[str, ...]] = ()
    # Operations never change, and each pass of the planner asks for their tensors again. A slot
    # keeps the answer out of `vars`, which holds only the fields.
    __slots__ = ("__dict__", "__weakref__", "_reads_and_writes")

    def reads(self) -> list[Tensor]:
        return self._tensors()[0].copy()

    def writes(self) -> list[Tensor]:
        return self._tensors()[1].copy()

    def unfused(self) -> list["Op"]:
        """Operations without a `consumer` that have the same effect when they run in turn."""
        return [self]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        if (known := getattr(self, "_reads_and_writes", None)) is None:
            writes, links = self._outputs()
            written = {*writes, *links}
            named = dict.fromkeys(_tensors_in(vars(self).values()))
            known = [tensor for tensor in named if tensor not in written], writes
            object.__setattr__(self, "_reads_and_writes", known)
        return known

    def _outputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """What it writes, and any tensors that only link its fused parts."""
        own = _tensors_in([getattr(self, name) for name in self.WRITES])
        inner = [value for value in vars(self).values() if isinstance(value, Op)]
        return own + [tensor for op in inner for tensor in op.writes()], []


Program = Sequence[Op]
Consumer = TypeVar("Consumer", bound=Op)


@dataclass(frozen=True, eq=False)
class Producer(Op, Generic[Consumer]):
    """An operation that may take in the only reader of its first output, as its `consumer`.

    The pair means the same as its parts, except that the tensor that links them is neither an input
    nor an output. A back end may run the parts, or fuse them and never store that tensor.
    """

    consumer: Consumer | None = field(default=None, kw_only=True)

    def unfused(self) -> list[Op]:
        return [replace(self, consumer=None), *self.consumer.unfused()] if self.consumer else [self]

    def _outputs(self) -> tuple[list[Tensor], list[Tensor]]:
        if not self.consumer:
            return super()._outputs()
        link, *others = replace(self, consumer=None)._outputs()[0]
        writes, links = self.consumer._outputs()
        return writes + others, [link, *links]


@dataclass(frozen=True, eq=False)
class Group(Op):
    """Operations that one kernel can run together. It means the same as its fields, run in turn."""

    def unfused(self) -> list[Op]:
        return [part for part in vars(self).values() if part]


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among the values, and in their arenas, tuples and stages."""
    tensors: list[Tensor] = []
    for value in values:
        if type(value) in WITHOUT_TENSORS:
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Arena):
            tensors += value.parts
        elif isinstance(value, tuple):
            tensors += _tensors_in(value)
        elif hasattr(value, "__dataclass_fields__"):
            tensors += _tensors_in(vars(value).values())
    return tensors
