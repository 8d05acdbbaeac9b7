"""Data-parallel jobs: what the launcher says of the ranks, and their process group over MPI."""

import functools
import itertools
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from cudacnn.errors import Failure, InputError
from cudacnn.system.process_group import ALONE_ADVICE, SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    import numpy as np

# What Open MPI, MPICH's launchers and Slurm's srun tell their processes.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
FORWARDING_SECONDS = 0.5  # for the launcher to pass on a last message, which an abort would drop
GRACE_SECONDS = 5  # how long a failed rank waits to see whether all the others fail too
TIMEOUT_SECONDS = 1800  # how long a rank waits for the others, unless CUDACNN_RANK_TIMEOUT is set

T = TypeVar("T")


def launched_ranks() -> int:
    if os.environ.get("CUDACNN_DISTRIBUTED") == "0":
        return 1
    if "TORCHELASTIC_RUN_ID" in os.environ and _count("WORLD_SIZE") > 1:
        raise InputError(
            "torchrun would start identical runs, since cudacnn's ranks talk through MPI: use "
            f"`mpiexec -n {_count('WORLD_SIZE')} cudacnn ...`. {ALONE_ADVICE}"
        )
    return next(filter(None, map(_count, SIZE_VARIABLES)), 1)


def _count(variable: str) -> int:
    """The number in an environment variable, or 0 if that is unset or empty."""
    if not (text := os.environ.get(variable, "").strip() or "0").isdecimal():
        raise InputError(f"{variable} must be a number of ranks, not `{text}`")
    return int(text)


def launcher() -> str:
    """The command that started the ranks. Under Slurm, mpiexec leaves its own variables too."""
    by_mpiexec = "OMPI_COMM_WORLD_SIZE" in os.environ or "MPI_LOCALNRANKS" in os.environ
    return "srun" if "SLURM_STEP_NUM_TASKS" in os.environ and not by_mpiexec else "mpiexec"


def stop_advice() -> str | None:
    """How to stop and save, under a launcher whose Ctrl-C leaves no time for that."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        how = "send SIGUSR1 to mpiexec"
    elif launcher() == "srun":
        how = f"run `scancel --signal=USR1 {os.environ.get('SLURM_JOB_ID', 'JOB')}`"
    else:
        return None
    return f"to stop and save, {how}: on Ctrl-C, this launcher kills the ranks before they can save"


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            advice = 'run `pip install ".[mpi]"` in the cudacnn checkout'
            problem = f"training on several ranks needs mpi4py: {advice} ({error})"
            raise Failure(f"{problem}. {ALONE_ADVICE}") from None
        self._comm, self._in_place = MPI.COMM_WORLD, MPI.IN_PLACE
        machine = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = self._comm.rank, self._comm.size
        self.local_rank, self.local_size = machine.rank, machine.size
        self._failures = self._comm.Dup()
        # The command loads NumPy after this.
        os.environ.setdefault("OMP_NUM_THREADS", str(_share_of_cores(machine.allgather)))
        if self.size != launched_ranks():
            raise Failure(
                f"{launched_ranks()} ranks were launched, but MPI sees {self.size}: "
                f"start the job with the mpiexec of the MPI that mpi4py loads. {ALONE_ADVICE}"
            )
        self._timeout = _timeout_seconds()
        self._deadline = math.inf
        threading.Thread(target=self._watchdog, daemon=True).start()

    def broadcast(self, value: T) -> T:
        with self.waiting():
            return self._comm.bcast(value)

    def all_gather(self, value: T) -> list[T]:
        with self.waiting():
            return self._comm.allgather(value)

    def sum_in_place(self, array: "np.ndarray") -> None:
        with self.waiting():
            self._comm.Allreduce(self._in_place, array)

    def all_failed(self) -> bool:
        barrier, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not (met := barrier.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return met

    def abort(self, status: int) -> None:
        time.sleep(FORWARDING_SECONDS)
        self._comm.Abort(status)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        outer, self._deadline = self._deadline, time.monotonic() + self._timeout
        try:
            yield
        finally:  # a wait that ends is progress, so it restarts the clock of one around it
            self._deadline = time.monotonic() + self._timeout if outer < math.inf else outer

    def _watchdog(self) -> None:
        """Aborts an overdue job. It has its own thread, as the main one is stuck in MPI or CUDA."""
        overdue_checks = 0
        # Two checks in a row, so that a whole job that was suspended has time to wake.
        while overdue_checks < 2:
            time.sleep(min(self._timeout / 4, 5))
            overdue_checks = overdue_checks + 1 if time.monotonic() > self._deadline else 0
        message = (
            f"rank {self.rank}: error: another rank has not answered for {self._timeout:g} s, so "
            "the job ends; --resume goes on from its last checkpoint. CUDACNN_RANK_TIMEOUT sets "
            "that time\n"
        )
        with suppress(OSError):
            os.write(2, message.encode())
        self.abort(1)


def _timeout_seconds() -> float:
    text = os.environ.get("CUDACNN_RANK_TIMEOUT") or str(TIMEOUT_SECONDS)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise InputError(f"CUDACNN_RANK_TIMEOUT must be a positive number of seconds, not `{text}`")


def _share_of_cores(all_gather: Callable[[Any], list[Any]]) -> int:
    """This rank's cores. A machine's ranks divide its cores, and a cgroup's divide its quota."""
    from cudacnn.kernels import host

    cores, quotas = all_gather(host.allowed_cores()), host.cpu_quotas()
    members = Counter(itertools.chain(*all_gather(list(quotas))))
    shares = [quota / members[group] for group, quota in quotas.items()]
    return max(int(min([len(set().union(*cores)) / len(cores), *shares])), 1)


@functools.cache
def init_process_group() -> ProcessGroup:
    return MpiProcessGroup() if launched_ranks() > 1 else SINGLE_PROCESS
