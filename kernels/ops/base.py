"""The base of all operations. Each lists what it reads and writes, so analyses can be generic."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from cudacnn.kernels.ops.window import Window
from cudacnn.kernels.tensor import Arena, Tensor

WITHOUT_TENSORS = frozenset({type(None), bool, int, float, str, Window})  # the commonest fields


class Op(Struct, frozen=True, eq=False, dict=True):
    """WRITES names the fields that an operation writes or updates in place. It reads the others.

    An operation in a field of another is fused into it, and runs on the outer one's result.
    """

    WRITES: ClassVar[tuple[str, ...]] = ()

    def reads(self) -> list[Tensor]:
        return self._reads_and_writes[0].copy()

    def writes(self) -> list[Tensor]:
        return self._reads_and_writes[1].copy()

    def unfused(self) -> list["Op"]:
        """Operations without a `consumer` that have the same effect when they run in turn."""
        return [self]

    @cached_property
    def _reads_and_writes(self) -> tuple[list[Tensor], list[Tensor]]:
        writes, links = self._outputs()
        written = {*writes, *links}
        named = dict.fromkeys(_tensors_in(astuple(self)))
        return [tensor for tensor in named if tensor not in written], writes

    def _outputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """What it writes, and any tensors that only link its fused parts."""
        own = _tensors_in([getattr(self, name) for name in self.WRITES])
        inner = [value for value in astuple(self) if isinstance(value, Op)]
        return own + [tensor for op in inner for tensor in op.writes()], []


Program = Sequence[Op]
Consumer = TypeVar("Consumer", bound=Op)


class Producer(Op, Generic[Consumer], frozen=True, kw_only=True):
    """An operation that may be fused with the only reader of its first output, its `consumer`.

    The pair means the same as its parts, except that the tensor that links them is neither an input
    nor an output. A back end may run the parts, or fuse them and never store that tensor.
    """

    consumer: Consumer | None = None

    def unfused(self) -> list[Op]:
        return [replace(self, consumer=None), *self.consumer.unfused()] if self.consumer else [self]

    def _outputs(self) -> tuple[list[Tensor], list[Tensor]]:
        if not self.consumer:
            return super()._outputs()
        link, *others = replace(self, consumer=None)._outputs()[0]
        writes, links = self.consumer._outputs()
        return writes + others, [link, *links]


class Group(Op, frozen=True):
    """Operations that a GPU can run together. It means the same as its fields, run in turn."""

    @property
    def parts(self) -> list[Op]:
        return [part for part in astuple(self) if part]

    @property
    def links(self) -> list[Tensor]:
        """The tensors that only pass from one part to another, and so are not outputs."""
        return []

    def unfused(self) -> list[Op]:
        return [op for part in self.parts for op in part.unfused()]

    def _outputs(self) -> tuple[list[Tensor], list[Tensor]]:
        outputs = [part._outputs() for part in self.parts]
        links = self.links + [link for _, inner in outputs for link in inner]
        return [tensor for writes, _ in outputs for tensor in writes if tensor not in links], links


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
        elif isinstance(value, Struct):
            tensors += _tensors_in(astuple(value))
    return tensors
