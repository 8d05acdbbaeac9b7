"""How much more memory this process may take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in versions 2 and 1


def free_bytes() -> int:
    """Within what the machine has, and what `ulimit`, a container or a job scheduler allows."""
    rooms = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - taken)
        rooms += [limit - used.rss for limit in _cgroup_limits()]
    return max(min(rooms), 0)


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group, and of each above it."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in LIMIT_FILES else ():
            with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
                yield int((CGROUPS / controller / group / LIMIT_FILES[controller]).read_text())
