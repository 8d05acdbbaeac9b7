"""Arrays are copied to the device and back intact and in order, on the emulator or on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.launch import Fft
from cudacnn.kernels.cuda.runtime import memory
from cudacnn.kernels.cuda.runtime.device import Card
from cudacnn.kernels.records import TARGET
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.emulator import cuda_backend
from tests.kernels.harness import backends, require_cufft
from tests.kernels.toys import Given, add, vector


@pytest.fixture
def backend():
    return backends("mma")[0]


def test_rounding_to_bf16_agrees_with_pytorch(backend):
    import torch

    bits = np.random.default_rng(0).integers(0, 2**32, 20000, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    values = np.append(np.concatenate([bits, ties]).view(np.float32), np.float32([np.inf, 3.4e38]))
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    tensor = Tensor("t", values.shape, persistent=True)
    with np.errstate(invalid="ignore"):  # some of the values are signalling NaNs
        backend.write(tensor, values)
    np.testing.assert_array_equal(backend.read(tensor)(), expected)


@pytest.mark.parametrize("dtype", [Real.WORKING, Real.FULL, np.dtype(np.uint16)])
@pytest.mark.parametrize("padded", [(), (-1,), (0, 2)])
def test_rows_come_back_as_written_and_padding_is_zero(backend, dtype, padded, monkeypatch):
    monkeypatch.setattr(memory, "PIECE_BYTES", 100)
    monkeypatch.setattr(memory, "PINNED_BYTES", 200)
    tensor, values = (
        Tensor("t", (7, 2, 5), dtype, padded, persistent=True),
        np.arange(70).reshape(7, 2, 5),
    )
    values[:2] = 0
    backend.write(tensor, values[2:], first_row=2)
    for rows in np.s_[:, 3:5, 4:4, -2:, 5:0:-2]:
        np.testing.assert_array_equal(backend.read(tensor, rows)(), values[rows], strict=False)
    assert np.count_nonzero(backend.memory.read_stored(tensor, 0, 7)()) == 50


def test_records_are_copied_unchanged(backend):
    tensor, records = Tensor("targets", (3,), TARGET, (), persistent=True), np.ones(3, TARGET)
    backend.write(tensor, records)
    assert (backend.read(tensor)() == records).all()


@pytest.mark.parametrize("padded, room", [((), 1000), ((-1,), 1000), ((), 100)])
def test_a_host_array_is_uploaded_in_place_unless_padded_or_large(
    backend, padded, room, monkeypatch
):
    monkeypatch.setattr(memory, "PINNED_BYTES", room)
    monkeypatch.setattr(memory, "PIECE_BYTES", 10)
    tensor = Tensor("t", (7, 5), np.dtype(np.uint16), padded, persistent=True)
    array, values = backend.host_array((7, 5), tensor.dtype), np.arange(35).reshape(7, 5)
    array[:] = values
    with mock.patch.object(backend.driver, "pinned", wraps=backend.driver.pinned) as pinned:
        backend.write_ahead(tensor, array[2:], 1)
    assert pinned.called == (bool(padded) or room == 100)
    del array  # before the copy has run
    np.testing.assert_array_equal(backend.read(tensor, slice(1, 6))(), values[2:], strict=False)


def test_a_write_that_does_not_fit_is_refused(backend):
    with pytest.raises(ValueError, match="does not fit"):
        backend.write(vector("x", 5, persistent=True), np.ones(3), first_row=3)


def test_the_host_runs_ahead_and_reads_on_another_thread(backend):
    x, total, reused = vector("x", persistent=True), vector("total", persistent=True), np.empty(64)
    (step,) = backend.load([[add(total, x, total)]])
    reads = []
    for value in range(1, 5):
        reused[:] = value
        backend.write(x, reused)
        step()
        reads.append(backend.read(total))
    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(read).result()[0] for read in reversed(reads)] == [20, 12, 6, 2]


def test_a_write_ahead_follows_initialisation_and_precedes_later_work(backend):
    x = vector("x", persistent=True, initial=np.ones(64))
    backend.write_ahead(x, np.full(32, 5.0), 32)
    assert backend.read(x)().tolist() == [1] * 32 + [5] * 32


def test_persistent_tensors_are_the_same_memory_in_every_load(backend):
    x, y = Arena([vector("x", initial=np.ones(64)), vector("y")]).parts
    backend.load([[add(x, x, y)]])[0]()
    backend.load([[add(y, y, x)]])[0]()
    assert (backend.read(x)() == 9).all()


def test_a_profile_runs_the_program_once(backend):
    x, y = vector("x", persistent=True, initial=np.ones(64)), vector("y")
    timings = backend.profile([add(x, x, y), add(x, y, x)])
    assert [(t.kernel, t.tensor, t.flops, t.bytes_moved) for t in timings] == [
        ("add", "y", 7, 512),
        ("add", "x", 7, 512),
    ]
    assert all(timing.seconds > 0 for timing in timings)
    assert (backend.read(x)() == 7).all()


def test_transforms_are_unscaled(backend):
    require_cufft()
    values = np.random.default_rng(0).standard_normal((2, 1, 4, 6))
    planes = Tensor("planes", values.shape, Real.FULL, (), persistent=True, initial=values)
    spectrum = Tensor("spectrum", (2, 1, 4, 4), np.dtype(np.complex64), ())
    there_and_back = [Fft(planes, spectrum, inverse) for inverse in (False, True)]
    backend.load([[Given((), (planes,), there_and_back)]])[0]()
    np.testing.assert_allclose(backend.read(planes)(), 24 * values, atol=1e-4)


def test_running_out_of_memory_names_the_tensor(backend):
    with pytest.raises(TooLarge, match=r"too little for images \(1024.0 GiB\)"):
        backend.read(Tensor("images", (2**40,), np.dtype(np.uint8), persistent=True))


def test_memory_is_freed_with_its_tensor():
    backend, tensor = cuda_backend("mma"), vector("x", 2**16, persistent=True)
    before = backend.free_bytes()
    backend.read(tensor)()
    assert backend.free_bytes() <= before - 2**18
    del tensor
    gc.collect()
    assert backend.free_bytes() == before


@pytest.mark.parametrize("name, capability, count, megahertz, tier, published", [
    ("NVIDIA A100", 80, 108, 1410, "mma", 312),
    ("NVIDIA A100", 80, 108, 1410, "plain", 19.5),
    ("NVIDIA H100", 90, 132, 1830, "wgmma", 989.4),
    ("NVIDIA GeForce RTX 4090", 89, 128, 2520, "mma", 165.2),
    ("Tesla T4", 75, 40, 1590, "plain", 8.1),
])  # fmt: skip
def test_ceilings_match_the_data_sheets(name, capability, count, megahertz, tier, published):
    card = Card(name, capability, count, 0, megahertz * 1e6, 0)
    assert card.ceilings(tier).flops_per_second == pytest.approx(published * 1e12, rel=0.01)
