"""Ctrl-C and SIGTERM, which mean the same here."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupt(KeyboardInterrupt):
    """Raised in a command by either signal, unless the trainer is listening for it."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main else []
    before = {n: signal.signal(n, lambda number, frame: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
