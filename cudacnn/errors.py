"""The errors that reach the user as one message, with no traceback."""


class Failure(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(Failure):
    """A config, a data file, a checkpoint or an argument is wrong."""

    exit_status = 2


class Stopped(KeyboardInterrupt):
    """A signal asked for a stop, and the run is saved.

    It is not an Exception, so `except Exception` around one trial does not swallow Ctrl-C.
    """

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal, self.exit_status = signal, 128 + signal
