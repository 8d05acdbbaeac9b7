"""The processes that train one model together: just this one, or the ranks of an MPI job."""

import functools
import os
from typing import TYPE_CHECKING, Any

from cudacnn.errors import Failure

if TYPE_CHECKING:
    import numpy as np

# What Open MPI, MPICH's launchers and Slurm's srun tell their processes.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), 1)


class Solo:
    rank, size, local_rank, local_size = 0, 1, 0, 1

    def broadcast(self, value: Any) -> Any:
        return value

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value]

    def sum_in_place(self, array: "np.ndarray") -> None:
        pass

    def abort(self, status: int) -> None:
        """Ends the other ranks, which would otherwise wait for this one for ever."""


class MpiTeam(Solo):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            cure = 'run `pip install ".[mpi]"` in the cudacnn checkout'
            raise Failure(f"training on several ranks needs mpi4py: {cure} ({error})") from None
        self._world, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._world.rank, self._world.size
        self.local_rank, self.local_size = machine.rank, machine.size
        if self.size != launched_ranks():
            raise Failure(
                f"{launched_ranks()} ranks were launched, but MPI sees {self.size}: "
                "start the job with the mpiexec of the MPI that mpi4py loads"
            )

    def broadcast(self, value: Any) -> Any:
        return self._world.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        return self._world.allgather(value)

    def sum_in_place(self, array: "np.ndarray") -> None:
        self._world.Allreduce(self._in_place, array)

    def abort(self, status: int) -> None:
        self._world.Abort(status)


SOLO = Solo()


@functools.cache
def join_team() -> Solo:
    return MpiTeam() if launched_ranks() > 1 else SOLO
