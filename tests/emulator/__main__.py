"""Runs a cudacnn command with an emulated GPU."""

import argparse
import os
import sys
from importlib import metadata

from packaging.version import Version

from benchmarks.counts.cards import CARDS
from cudacnn.cli.main import main
from tests import emulator
from tests.emulator import standin

parser = argparse.ArgumentParser("python -m tests.emulator", description=__doc__)
parser.add_argument(
    "--through-cupy",
    action="store_true",
    help="use the real CuPy, NVRTC and driver.py, over a stand-in for NVIDIA's libraries",
)
group = parser.add_argument_group("with --through-cupy", argument_default=argparse.SUPPRESS)
group.add_argument("--card", choices=CARDS, help="by default h100")
group.add_argument("--dry", action="store_true", help="check each launch, but run no kernel")
group.add_argument("--gpus", type=int, help="how many there are; by default 1")
group.add_argument("--gib", type=float, help="each one's memory; by default 16")
group.add_argument("--cuda", type=int, help="the driver's CUDA version; by default 13000")
group.add_argument("--hang", metavar="KERNEL", help="this kernel never finishes")
group.add_argument("--fail", metavar="FUNCTION:N:STATUS", help="fail its Nth call, or with * all")
group.add_argument("--module", action="store_true", help="COMMAND is a module, such as pytest")
parser.add_argument("command", metavar="COMMAND ...", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command = options.pop("command")

if not options.pop("through_cupy"):
    if options:
        parser.error(f"--{next(iter(options))} needs --through-cupy")
    with emulator.emulated():
        sys.exit(main(command))
cupy = next(iter(metadata.distributions(name="cupy-cuda13x")), None)
if not cupy or Version(cupy.version) < Version("14.3"):
    parser.error("--through-cupy needs the cuda13 extra, with CuPy 14.3 or later")
program = [sys.executable, "-m", *([] if options.pop("module", False) else ["cudacnn"]), *command]
os.execve(sys.executable, program, standin.environment(**options))
