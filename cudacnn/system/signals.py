"""The signals that ask a run to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from cudacnn.kernels import stopping

# A closed terminal; the warnings that schedulers send, and Open MPI forwards; Windows' Ctrl-Break.
OTHER_STOP_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


class Interrupt(KeyboardInterrupt):
    """Raised in a command by any stop signal, unless the trainer is listening for it."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Handles Ctrl-C and SIGTERM, and the other stop signals where they would kill the process.

    So a SIGHUP that `nohup` ignores stays ignored, and a host program keeps its own handlers.
    """
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [signal.SIGINT, signal.SIGTERM]
        for number in (getattr(signal, n) for n in OTHER_STOP_SIGNALS if hasattr(signal, n)):
            current = signal.getsignal(number)
            if current is signal.SIG_DFL or isinstance(current, _Handler):
                numbers.append(number)
    before = {number: signal.signal(number, _Handler(handler)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
        if numbers:
            stopping.withdraw()


class _Handler:
    def __init__(self, handler: Callable[[int], None]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> None:
        stopping.request()
        self.handler(number)
