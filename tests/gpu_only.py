"""A pytest plugin, `-p tests.gpu_only`: skips tests that use the emulator or only compile.

Such tests take most of the suite's time, and say nothing about the GPU at hand.
"""

import pytest

from tests import emulator
from tests.emulator import standin
from tests.kernels import harness


def skip(*arguments, **options):
    pytest.skip("does not use the GPU")


# Plugins load first, so the test modules import these replacements.
emulator.cuda_backend = emulator.emulated = standin.environment = skip
harness.cuda_backend = harness.compile_everywhere = skip
