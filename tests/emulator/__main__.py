"""Runs a cudacnn command with the emulator as its GPU."""

import sys

from cudacnn.cli.main import main
from tests.emulator import emulated

with emulated():
    sys.exit(main())
