"""The processes that train one model together: just this one, or the ranks of an MPI job."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from cudacnn.errors import Failure

if TYPE_CHECKING:
    import numpy as np

# What Open MPI, MPICH's launchers and Slurm's srun tell their processes.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
GRACE_SECONDS = 5  # for which a rank that has failed waits to see whether all have

Result = TypeVar("Result")


def launched_ranks() -> int:
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), 1)


class ProcessGroup:
    """The base is the group of one process, whose collectives are trivial."""

    rank, size, local_rank, local_size = 0, 1, 0, 1
    cores: int  # a rank's share of its machine's, where there are several

    def broadcast(self, value: Any) -> Any:
        return value

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value]

    def sum_in_place(self, array: "np.ndarray") -> None:
        pass

    def lead(self, work: Callable[[], Result]) -> Result:
        """Rank 0 alone does it. Every rank gets its result, or its Failure."""
        outcome: Any = None
        try:
            outcome = work() if self.rank == 0 else None
        except Failure as failure:
            outcome = failure
        if isinstance(outcome := self.broadcast(outcome), Failure):
            raise outcome
        return outcome

    def all_failed(self) -> bool:
        """Called by a rank that has failed: whether the others soon do too."""
        return True

    def abort(self, status: int) -> None:
        """Ends the other ranks, which would otherwise wait for this one for ever."""


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            cure = 'run `pip install ".[mpi]"` in the cudacnn checkout'
            raise Failure(f"training on several ranks needs mpi4py: {cure} ({error})") from None
        self._comm, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        machine = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._comm.rank, self._comm.size
        self.local_rank, self.local_size = machine.rank, machine.size
        self._failures = self._comm.Dup()
        self.cores = max(len(set().union(*machine.allgather(_own_cores()))) // machine.size, 1)
        if self.size != launched_ranks():
            raise Failure(
                f"{launched_ranks()} ranks were launched, but MPI sees {self.size}: "
                "start the job with the mpiexec of the MPI that mpi4py loads"
            )

    def broadcast(self, value: Any) -> Any:
        return self._comm.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        return self._comm.allgather(value)

    def sum_in_place(self, array: "np.ndarray") -> None:
        self._comm.Allreduce(self._in_place, array)

    def all_failed(self) -> bool:
        meeting, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not (met := meeting.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return met

    def abort(self, status: int) -> None:
        self._comm.Abort(status)


def _own_cores() -> set[int]:
    """A container or a scheduler may allow only some of the machine's."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


SINGLE_PROCESS = ProcessGroup()


@functools.cache
def init_process_group() -> ProcessGroup:
    return MpiProcessGroup() if launched_ranks() > 1 else SINGLE_PROCESS
