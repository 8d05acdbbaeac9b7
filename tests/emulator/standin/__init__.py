"""Stand-ins for NVIDIA's C libraries, so that the real CuPy and driver.py run without a GPU.

A Python process started with `environment()` sees the stand-in as its GPU, and so do its children.
NVRTC builds real cubins, each launch is checked against its cubin, and the emulator runs it.
The rules enforced here are our reading of CUDA's documentation, not a real driver's behaviour.
It imports nothing of cudacnn until a GPU is opened, so that a command starts as it really would.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "CUDACNN_STANDIN"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Settings:
    card: str = "h100"
    dry: bool = False  # launches are checked but not run, so every result is zero
    gpus: int = 1
    gib: float = 16
    cuda: int = 13000  # what cuDriverGetVersion answers
    hang: str = ""  # a kernel that never finishes
    fail: str = ""  # FUNCTION:N:STATUS makes the Nth call of a function return that status

    @classmethod
    def inherited(cls):
        return cls(**json.loads(os.environ[VARIABLE]))


def environment(**settings):
    """The environment variables for a subprocess. A child that sets PYTHONPATH must extend it."""
    paths = [HERE / "site", HERE.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        VARIABLE: json.dumps(asdict(Settings(**settings))),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
