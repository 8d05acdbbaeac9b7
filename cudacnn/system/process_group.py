"""The processes that train one model together, as an interface, and the group of just one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar, cast

from cudacnn.errors import Failure, InputError

if TYPE_CHECKING:
    import numpy as np

ALONE_ADVICE = "To let each task train on its own, set CUDACNN_DISTRIBUTED=0"

T = TypeVar("T")


class ProcessGroup(ABC):
    rank: int
    size: int
    local_rank: int  # among the ranks on this machine
    local_size: int

    @abstractmethod
    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""

    @abstractmethod
    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""

    @abstractmethod
    def sum_in_place(self, array: "np.ndarray") -> None:
        """An all-reduce."""

    @abstractmethod
    def all_failed(self) -> bool:
        """Called by a rank that has failed: whether the others fail too, within a grace period."""

    @abstractmethod
    def abort(self, status: int) -> None:
        """Ends the other ranks, which would otherwise wait for this one for ever."""

    @abstractmethod
    def waiting(self) -> AbstractContextManager[None]:
        """Marks a block that waits for the other ranks. If it times out, the job is aborted."""

    def require_same(self, **values: object) -> None:
        """Refuses, on every rank, tasks that were launched together but are not one run."""
        first, *others = self.all_gather(values)
        for rank, theirs in enumerate(others, 1):
            for key in first | theirs:
                if first.get(key) != theirs.get(key):
                    raise InputError(
                        f"these {self.size} tasks would train one model together, but they differ "
                        f"in {key}: rank 0 has {first.get(key)}, and rank {rank} has "
                        f"{theirs.get(key)}. {ALONE_ADVICE}"
                    )

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. Every rank gets its result, or raises its Failure."""
        outcome: T | Failure | None = None
        try:
            outcome = work() if self.rank == 0 else None
        except Failure as failure:
            outcome = failure
        if isinstance(outcome := self.broadcast(outcome), Failure):
            raise outcome
        return cast(T, outcome)


class SingleProcessGroup(ProcessGroup):
    rank, size, local_rank, local_size = 0, 1, 0, 1

    def broadcast(self, value: T) -> T:
        return value

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def sum_in_place(self, array: "np.ndarray") -> None:
        pass

    def all_failed(self) -> bool:
        return True

    def abort(self, status: int) -> None:
        pass

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()


SINGLE_PROCESS = SingleProcessGroup()
