"""Chooses the GPU that a test of the application runs on."""

import contextlib

from cudacnn.kernels.cuda import device_count
from tests import tiny
from tests.emulator import emulated


def any_gpu():
    """The machine's GPU if it has one, or else the emulator. The test must be marked `uses_gpu`."""
    return contextlib.nullcontext() if device_count() else emulated()


def emulated_if_cuda(device):
    return emulated() if device == "cuda" else contextlib.nullcontext()


def assert_the_gpu_follows_the_cpu(cli, config, *overrides):
    """Trains in fp32 on both, into the folders `gpu` and `cpu`."""
    words = "train", config, *overrides, "train.precision=fp32"
    with any_gpu():
        on_gpu = cli(*words, "--device", "cuda", "--output", "gpu")
    assert on_gpu.stderr.startswith("device: cuda")
    cli(*words, "--device", "cpu", "--output", "cpu")
    tiny.assert_close("gpu", "cpu", 1e-4)
