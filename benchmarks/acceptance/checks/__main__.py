"""Runs one check. The runner quotes the last line of its output, so that line gives the cause."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.acceptance.checks import Failed, Skipped
from benchmarks.acceptance.runner import SKIPPED

function, arguments, path = json.loads(sys.argv[1])
module, _, name = function.partition(".")
figures, draft = {}, Path(f"{path}.partial")
try:
    for more in getattr(importlib.import_module(f"{__package__}.{module}"), name)(*arguments):
        figures |= more
        draft.write_text(json.dumps(figures))
        draft.replace(path)
except (Skipped, Failed) as reason:
    print(f"\n{reason}")
    sys.exit(SKIPPED if isinstance(reason, Skipped) else 1)
except subprocess.CalledProcessError as error:  # the command has already said why, unless killed
    sys.exit(f"\n{error}" if error.returncode < 0 else 1)
