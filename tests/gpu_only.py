"""A pytest plugin, `-p tests.gpu_only`: skips tests that use the emulator or only compile.

Such tests take most of the suite's time, and say nothing about the GPU at hand.
"""

import pytest

from tests import emulator
from tests.emulator import standin
from tests.kernels import harness


def skip(*arguments, **options):
    pytest.skip("does not use the GPU")


def pytest_ignore_collect(collection_path):
    """These run the stand-in in subprocesses, and import what a GPU's machine need not have."""
    return collection_path.name == "test_through_cupy.py" or None


# Plugins load first, so the test modules import these replacements.
emulator.cuda_backend = emulator.emulated = standin.environment = skip
harness.cuda_backend = harness.compile_everywhere = skip
