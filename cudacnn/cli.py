"""The `cudacnn` command. Each subcommand's module is imported only when it runs."""

import argparse
import importlib
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence

from cudacnn.console import say
from cudacnn.errors import Failure, InputError, Stopped
from cudacnn.team import SOLO, join_team, launched_ranks

COMMANDS = {
    "train": "train a config or a recipe, or resume a run",
    "test": "score the test split, plainly or by voting",
    "predict": "label image files and folders",
    "export": "write a model as ONNX, and check the result",
    "check": "validate a config and its data; show shapes, parameters and costs",
    "sweep": "train every combination of some values, and rank them",
    "preview": "draw a sheet of augmented training images",
    "gradcheck": "compare a network's gradients with finite differences",
    "bench": "time each kernel of a training step",
    "doctor": "check this machine's device against the reference",
    "convert": "translate a CUDA-CNN config, and its checkpoint",
}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = _top_parser().parse_args(arguments[:1]).command
    team = SOLO
    try:
        if name in ("train", "sweep") and launched_ranks() > 1:
            team = join_team()
            share = max((os.cpu_count() or 1) // team.local_size, 1)
            os.environ.setdefault("OMP_NUM_THREADS", str(share))  # before NumPy loads its BLAS
        _run(name, arguments[1:])
        return 0
    except Stopped as stop:
        if team.rank == 0:
            say(stop)
        return stop.exit_status
    except Failure as failure:
        time.sleep(5 * bool(team.rank))  # where all ranks fail alike, rank 0 speaks and aborts
        say(f"error: {failure}")
        status = failure.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or the exit would flush again
        status = 1
    except Exception:
        traceback.print_exc()
        status = 1
    team.abort(status)
    return status


def _run(name: str, arguments: list[str]) -> None:
    from cudacnn.kernels.backend import DeviceError, TooLarge

    command = importlib.import_module(f"cudacnn.commands.{name}")
    parser = argparse.ArgumentParser(
        f"cudacnn {name}", description=COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    try:
        command.run(parser.parse_intermixed_args(arguments))
    except DeviceError as error:
        raise Failure(error) from None
    except (TooLarge, MemoryError) as error:
        raise InputError(f"too large for this device's memory. {error}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(error) from None


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cudacnn",
        description="Trains image classifiers from a YAML file. Try: cudacnn train quickstart",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


class _Version(argparse.Action):
    """Reads the package's metadata only when asked, as that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *ignored: object) -> None:
        from importlib.metadata import version

        print(f"cudacnn {version('cudacnn')}")
        parser.exit()
