"""The `cudacnn` command. Each subcommand's module is imported only when it runs."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from cudacnn import __version__
from cudacnn.cli.arguments import add_device
from cudacnn.errors import Failure, InputError, Stopped
from cudacnn.system.distributed import (
    SINGLE_PROCESS,
    ProcessGroup,
    init_process_group,
    launched_ranks,
)
from cudacnn.system.signals import Interrupt, on_stop_signal

COMMANDS = {
    "train": "train a config or a recipe, or resume a run",
    "test": "score the test split, plainly or by voting",
    "predict": "label image files and folders",
    "export": "write a model as ONNX, and check the result",
    "check": "validate a config and its data; show shapes, parameters and costs",
    "recipes": "list the recipes, or print one",
    "runs": "compare the runs in Result/ on validation",
    "sweep": "train every combination of some values, and rank them",
    "preview": "draw a sheet of augmented training images",
    "gradcheck": "compare a network's gradients with finite differences",
    "bench": "time each kernel of a training step",
    "doctor": "check this machine's device against the reference",
    "convert": "translate a CUDA-CNN config, and its checkpoint",
}
DEVICE_COMMANDS = ("train", "test", "predict", "sweep", "bench", "doctor")  # they always open one


def main(arguments: Sequence[str] | None = None, owns_process: bool = False) -> int:
    try:
        return _main(list(sys.argv[1:] if arguments is None else arguments), owns_process)
    finally:
        _discard_unwritable_output()


def _discard_unwritable_output() -> None:
    """Drops what cannot be flushed, or Python would fail at it on exit, with a status of 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _main(arguments: list[str], owns_process: bool) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    name = _top_parser().parse_args(arguments[:1]).command
    world: ProcessGroup = SINGLE_PROCESS
    signals: list[int] = []

    def interrupt(number: int) -> None:
        signals.append(number)
        raise Interrupt(number)

    try:
        with on_stop_signal(interrupt):
            if name in ("train", "sweep") and launched_ranks() > 1:
                world = init_process_group()
            elif owns_process and name in DEVICE_COMMANDS:
                _start_device(arguments[1:])
            _run(name, arguments[1:], owns_process)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        status, message = _exit_status_and_message(error, max(signals, default=0))
    from cudacnn.system.console import say  # imported late, to install the handlers sooner

    if message and world.rank == 0:
        say(message)
    if not world.all_failed():
        if message and world.rank > 0:
            say(f"rank {world.rank}: {message}")
        world.abort(status)
    return status


def _start_device(arguments: list[str]) -> None:
    """Starts the GPU before the command's modules are imported, which takes about as long."""
    from cudacnn.system.devices import start_device

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-h", "--help", action="store_true")
    add_device(parser)
    with contextlib.suppress(argparse.ArgumentError):  # the command's own parser reports it
        if not (parsed := parser.parse_known_args(arguments)[0]).help:
            start_device(parsed.device)


def _exit_status_and_message(error: BaseException, signal: int) -> tuple[int, str]:
    if isinstance(error, Stopped):
        return error.exit_status, str(error)
    if signal:  # a library may have turned the Interrupt into another error, such as ImportError
        return 128 + signal, "stopped"
    if isinstance(error, Failure):
        return error.exit_status, f"error: {error}"
    if isinstance(error, BrokenPipeError):
        return 1, ""
    return 1, traceback.format_exc().rstrip()


def _run(name: str, arguments: list[str], owns_process: bool) -> None:
    from cudacnn.kernels.backend import DeviceError, TooLarge

    command = importlib.import_module(f"cudacnn.cli.{name}")
    if owns_process:
        gc.freeze()  # the modules live until exit, so later collections need not scan them
    parser = argparse.ArgumentParser(
        f"cudacnn {name}", description=COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    try:
        command.run(_parse(parser, arguments))
        # Output that cannot be written is a failure, except for `train`, whose result is on disk.
        if sys.stdout and name != "train":
            sys.stdout.flush()
    except DeviceError as error:
        raise Failure(error) from None
    except (TooLarge, MemoryError) as error:
        raise InputError(f"too large for this device's memory. {error}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(error) from None


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Other trainers take `--epochs 3`, so an unknown option is looked for among the keys."""
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        from cudacnn.config.hints import any_section_hint

        takes_keys = "KEY=VALUE" in parser.format_usage()
        hint = any_section_hint(unknown[0].partition("=")[0].split(".")[-1]) if takes_keys else ""
        usage = " Keys are set as KEY=VALUE, without dashes" if hint.endswith("?") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}{usage}")
    return parsed


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cudacnn",
        description="Trains image classifiers from a YAML file. Try: cudacnn train quickstart",
    )
    parser.add_argument("--version", action="version", version=f"cudacnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
