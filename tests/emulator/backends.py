"""CUDA back ends whose driver is the emulator."""

import contextlib
from unittest import mock

from msgspec.structs import replace

from cudacnn.kernels.cuda.runtime import libcuda, opening
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from tests.emulator.driver import CARD, EmulatedDriver

TURING = replace(CARD, name="emulated Turing", capability=75, shared_bytes=64 * 1024)


def cuda_backend(tier, world=None, reverse=False, card=CARD):
    """`reverse` runs the last block and its last thread first; a race may show in one order."""
    return CudaBackend(EmulatedDriver(0, card, reverse), tier, world)


@contextlib.contextmanager
def emulated(card=CARD, gpus=2):
    answers = {"cuDriverGetVersion": 13000, "cuDeviceGetCount": gpus}
    with (
        mock.patch.object(libcuda, "_query", answers.get),
        mock.patch.object(libcuda, "device_uuid", lambda index: bytes([index])),
        mock.patch.object(opening, "_open_driver", lambda index: EmulatedDriver(index, card)),
    ):
        yield
