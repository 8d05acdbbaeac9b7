"""The real driver's error handling and tensor maps, and how opening a GPU fails."""

import contextlib
import ctypes
import gc
import inspect
import os
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels.backend import DeviceError
from cudacnn.kernels.cuda import device_count, open_cuda
from cudacnn.kernels.cuda.runtime import libcuda
from cudacnn.kernels.cuda.runtime.device import Driver, Span
from tests import emulator

without_gpu = pytest.mark.skipif(device_count() > 0, reason="the other tests use the GPU itself")
SPAN = Span(0x7F0000001000, 1024, None)


@pytest.fixture
def module():
    pytest.importorskip("cupy")
    from cudacnn.kernels.cuda.runtime import driver

    return driver


@pytest.fixture
def driver(module, monkeypatch):
    monkeypatch.setattr(module.runtime, "setDevice", mock.Mock())
    unopened = object.__new__(module.CupyDriver)
    unopened.index = 0
    return unopened


def test_both_drivers_meet_the_protocol(module):
    def methods(kind):
        public = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
        return {name: list(inspect.signature(value).parameters) for name, value in public.items()}

    assert methods(emulator.EmulatedDriver) == methods(Driver) == methods(module.CupyDriver)


def test_every_call_selects_its_own_gpu(module, driver):
    driver.index, stream = 1, mock.Mock()
    replay = driver.capture(stream, mock.Mock())
    replay()
    stream.end_capture().launch.assert_called_once_with(stream)
    assert module.runtime.setDevice.call_args_list == [mock.call(1)] * 2


@pytest.mark.parametrize("status, kind, message", [
    (2, MemoryError, "out of memory"),
    (700, DeviceError, "illegal memory access.*cudacnn doctor"),
])  # fmt: skip
def test_cuda_errors_are_translated(module, driver, status, kind, message):
    stream = mock.Mock()
    stream.end_capture().launch.side_effect = module.runtime.CUDARuntimeError(status)
    replay = driver.capture(stream, mock.Mock())
    with pytest.raises(kind, match=message):
        replay()


def test_a_failed_capture_ends_and_names_its_first_error(module, driver):
    stream, error = mock.Mock(), module.runtime.CUDARuntimeError
    stream.end_capture.side_effect = error(904)  # streams left unjoined
    with pytest.raises(DeviceError, match="cudaErrorInvalidValue"):
        driver.capture(stream, mock.Mock(side_effect=error(1)))
    stream.end_capture.assert_called_once()


def test_nothing_is_destroyed_after_a_fault(module, driver, monkeypatch):
    monkeypatch.setattr(module.runtime, "eventQuery", lambda event: 700)

    class Faulted:
        ptr = 0

    event = Faulted()
    with contextlib.suppress(DeviceError):
        driver.synchronize(event)
    event = weakref.ref(event)
    gc.collect()
    assert event()


# Defined against NVIDIA's own prototypes, these write their arguments into the map.
ENCODERS = """
#include <cuda.h>
#define NOTE(value) *notes++ = (int)(value)
#define NOTE_ALL(values, count) for (unsigned i = 0; i < count; ++i) NOTE(values[i])
#define HEAD CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data, \\
    const cuuint64_t* sizes, const cuuint64_t* strides
#define TAIL const cuuint32_t* steps, CUtensorMapInterleave interleave, \\
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
#define START int* notes = (int*)map; NOTE_ALL(sizes, rank); NOTE_ALL(strides, rank - 1)
#define END NOTE_ALL(steps, rank); \\
    return (size_t)map % 128 || (size_t)data != 0x7F0000001000 || interleave || fill || \\
        type != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || swizzle != CU_TENSOR_MAP_SWIZZLE_128B
CUresult cuTensorMapEncodeTiled(HEAD, const cuuint32_t* box, TAIL) {
  START; NOTE_ALL(box, rank); END;
}
CUresult cuTensorMapEncodeIm2col(HEAD, const int* lower, const int* upper, cuuint32_t channels,
                                 cuuint32_t pixels, TAIL) {
  START; NOTE_ALL(lower, 2); NOTE_ALL(upper, 2); NOTE(channels); NOTE(pixels); END;
}
"""


def test_tensor_maps_are_encoded_as_cuda_h_declares(module, driver, tmp_path, monkeypatch):
    from cuda.pathfinder import find_nvidia_header_directory

    library, headers = tmp_path / "encoders.so", find_nvidia_header_directory("cudart")
    command = ["gcc", "-shared", "-fPIC", f"-I{headers}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=ENCODERS, text=True, check=True)
    monkeypatch.setattr(libcuda, "library", lambda: ctypes.CDLL(library))
    monkeypatch.setattr(libcuda, "error_name", lambda status: f"status {status}")

    tiled = driver.tiled_map(SPAN, (72, 5, 3), (144, 720), (64, 8, 1))
    assert tiled.shape == (1,)
    assert tiled.view(np.int32)[:12].tolist() == [72, 5, 3, 144, 720, 64, 8, 1, 1, 1, 1, 0]
    window = driver.window_map(SPAN, (8, 5, 6, 2), (16, 80, 480), (-1, -2), (0, -3), (2, 3), 128)
    expected = [8, 5, 6, 2, 16, 80, 480, -1, -2, 0, -3, 64, 128, 1, 2, 3, 1]
    assert window.view(np.int32)[:17].tolist() == expected
    with pytest.raises(DeviceError, match="status 1"):
        driver.tiled_map(Span(16, 16, None), (8, 1), (16,), (64, 1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_missing_library_names_its_extra(driver, monkeypatch):
    monkeypatch.setattr("cupy.cuda.nccl.available", False)
    monkeypatch.setattr(libcuda, "driver_major", lambda: 12)
    with pytest.raises(DeviceError, match=r'NCCL: run `pip install ".\[nccl12\]"`'):
        driver.all_reduce(None, SPAN)


@pytest.mark.parametrize("capability, precision, hopper, tier", [
    (75, "bf16", True, "plain"),
    (89, "bf16", True, "mma"),
    (90, "fp32", True, "plain"),
    (90, "bf16", False, "mma"),
    (90, "bf16", True, "wgmma"),
    (120, "bf16", True, "mma"),
])  # fmt: skip
def test_the_tier_follows_the_card(capability, precision, hopper, tier):
    with emulator.emulated(replace(emulator.CARD, capability=capability)):
        backend = open_cuda(1, precision, hopper)
    assert backend.target.tier == tier
    assert backend.description.startswith(f"cuda:1, emulator, {backend.precision}")


def test_an_old_or_absent_gpu_is_refused():
    with emulator.emulated(replace(emulator.CARD, capability=70)):
        with pytest.raises(DeviceError, match=r"capability 7\.0, and the kernels need 7\.5"):
            open_cuda(0, "bf16")
        with pytest.raises(DeviceError, match="no cuda:2: the NVIDIA driver sees 2"):
            open_cuda(2, "bf16")


@pytest.mark.parametrize("version, symptom", [
    (None, "No NVIDIA driver"),
    (11080, "predates CUDA 12"),
    (12040, r'(?s)cupy.*pip install ".\[cuda12\]"'),
    (14000, r'(?s)cupy.*pip install ".\[cuda13\]"'),
])  # fmt: skip
def test_a_missing_driver_or_cupy_says_what_to_install(version, symptom, monkeypatch):
    answers = {"cuDriverGetVersion": version, "cuDeviceGetCount": 1}
    monkeypatch.setattr(libcuda, "_query", answers.get)
    monkeypatch.setenv("CUPY_CACHE_DIR", "")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "cudacnn.kernels.cuda.runtime.driver", raising=False)
    with pytest.raises(DeviceError, match=symptom):
        open_cuda(0, "bf16")


@without_gpu
def test_cupy_loads_late_and_survives_an_unwritable_cache(module, tmp_path):
    script = """if True:
        import sys
        from cudacnn.kernels.cuda.runtime import libcuda, opening, survey
        assert "cupy" not in sys.modules
        libcuda._query = {"cuDriverGetVersion": 12040, "cuDeviceGetCount": 1}.get
        opening.open_cuda(0, "bf16")"""
    (tmp_path / "file").touch()
    environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "file/cache")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"DeviceError: CUDA does not start: cudaError" in done.stderr
