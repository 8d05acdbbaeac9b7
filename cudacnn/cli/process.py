"""The command's entry point. It tunes the whole process, which `main` must not do to its caller."""

import gc
import os
import sys

# Start-up allocates a million objects that live until exit. At Python's default of 700, the
# collector spends a tenth of that time scanning them.
ALLOCATIONS_PER_COLLECTION = 200_000
# How long a thread that returns from NumPy or CUDA may wait for the GIL. The default is 5 ms.
SWITCH_SECONDS = 0.0005
LIBRARY_SETTINGS = {
    "OPENBLAS_THREAD_TIMEOUT": "20",  # an idle thread spins for 2^20 cycles, not for 0.1 s
    "PYDANTIC_DISABLE_PLUGINS": "__all__",  # it would search every installed package for them
}


def run() -> int:
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    sys.setswitchinterval(SWITCH_SECONDS)
    for name, value in LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    from cudacnn.cli.main import main

    status = main(owns_process=True)
    gc.freeze()  # or Python would scan every object again as it exits
    return status
