"""Lets a wait for a hung device give up, once a signal has asked the process to stop."""

import math
import time

GRACE_SECONDS = 15  # far longer than queued work takes, and within Slurm's 30 s before SIGKILL

_requested_at = math.inf


def request() -> None:
    global _requested_at
    _requested_at = min(_requested_at, time.monotonic())


def withdraw() -> None:
    global _requested_at
    _requested_at = math.inf


def is_overdue(waiting_since: float) -> bool:
    """Whether this wait has outlasted the grace period. Without a request, it never has."""
    return time.monotonic() > max(waiting_since, _requested_at) + GRACE_SECONDS
