"""How many cores and how much more memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in versions 2 and 1
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def free_bytes() -> int:
    """Within what the machine has, and what `ulimit`, a container or a job scheduler allows."""
    rooms = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - taken)
        rooms += [limit - used.rss for limit in _memory_limits()]
    return max(min(rooms), 0)


def thread_count() -> int:
    """OMP_NUM_THREADS, which MPI ranks set to their share; else `core_count`."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return core_count()


def core_count() -> int:
    """The cores that this process can keep busy, within its affinity and its cgroups' quotas."""
    return min([len(allowed_cores()), *map(math.ceil, cpu_quotas().values())])


def allowed_cores() -> set[int]:
    """The cores that this process may run on, which a container or a scheduler may restrict."""
    return os.sched_getaffinity(0) if psutil.LINUX else set(range(os.cpu_count() or 1))


def _memory_limits() -> Iterator[int]:
    for controller, folder in _cgroups("memory"):
        with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
            yield int((folder / LIMIT_FILES[controller]).read_text())


def cpu_quotas() -> dict[Path, float]:
    """The CPU quotas that apply, in cores, by the folder of the cgroup that sets each."""
    quotas = {}
    for controller, folder in _cgroups("cpu"):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in QUOTA_FILES[controller])
            quota, period = map(int, text.split())
            if quota > 0:
                quotas[folder] = quota / period
    return quotas


def _cgroups(wanted: str) -> Iterator[tuple[str, Path]]:
    """The folders of this process's group and of each above it. Version 2 names no controller."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for controller in {"", wanted} & set(controllers.split(",")):
            yield from ((controller, CGROUPS / controller / group) for group in (own, *own.parents))
