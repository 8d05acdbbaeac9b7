"""The processes that train one model together: just this one, or the ranks of an MPI job."""

import functools
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

from cudacnn.errors import Failure

if TYPE_CHECKING:
    import numpy as np

# What Open MPI, MPICH's launchers and Slurm's srun tell their processes.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
GRACE_SECONDS = 5  # how long a failed rank waits to see whether all the others fail too

T = TypeVar("T")


def launched_ranks() -> int:
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), 1)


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


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            advice = 'run `pip install ".[mpi]"` in the cudacnn checkout'
            raise Failure(f"training on several ranks needs mpi4py: {advice} ({error})") from None
        self._comm, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        machine = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._comm.rank, self._comm.size
        self.local_rank, self.local_size = machine.rank, machine.size
        self._failures = self._comm.Dup()
        cores = max(len(set().union(*machine.allgather(_own_cores()))) // machine.size, 1)
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))  # the command loads NumPy after this
        if self.size != launched_ranks():
            raise Failure(
                f"{launched_ranks()} ranks were launched, but MPI sees {self.size}: "
                "start the job with the mpiexec of the MPI that mpi4py loads"
            )

    def broadcast(self, value: T) -> T:
        return self._comm.bcast(value)

    def all_gather(self, value: T) -> list[T]:
        return self._comm.allgather(value)

    def sum_in_place(self, array: "np.ndarray") -> None:
        self._comm.Allreduce(self._in_place, array)

    def all_failed(self) -> bool:
        barrier, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not (met := barrier.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return met

    def abort(self, status: int) -> None:
        self._comm.Abort(status)


def _own_cores() -> set[int]:
    """The cores that this process may use, which a container or a scheduler may restrict."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


SINGLE_PROCESS = SingleProcessGroup()


@functools.cache
def init_process_group() -> ProcessGroup:
    return MpiProcessGroup() if launched_ranks() > 1 else SINGLE_PROCESS
