"""Tests that need the stand-in in their own process. test_through_cupy.py runs them there."""

import gc

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from cudacnn.kernels.backend import DeviceError
from cudacnn.kernels.cuda import open_cuda
from cudacnn.kernels.cuda.launch import Collective
from cudacnn.kernels.cuda.runtime import driver
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.kernels.tensor import Arena
from cudacnn.system.process_group import SINGLE_PROCESS
from tests.emulator import KernelError
from tests.emulator.standin.graphs import ORDINARY, PROGRAMMATIC
from tests.emulator.standin.install import install
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.harness import compare
from tests.kernels.toys import Given, add, vector


@pytest.fixture
def backend():
    return open_cuda(0, "bf16", world=SINGLE_PROCESS)


def ones(length=64):
    return vector("x", length, persistent=True, initial=np.ones(length))


def test_the_card_is_read_from_its_attributes(backend):
    card, expected = backend.driver.card, install().card
    assert card.name.endswith(expected.name)
    assert astuple(card)[1:] == pytest.approx(astuple(expected)[1:], 1e-6)


def test_cubins_load_from_bytes_and_only_once(backend):
    x, calls = ones(72), install().calls
    before = calls["cuModuleLoadData"]
    backend.load([[add(x, x, x)]])
    open_cuda(0, "bf16").load([[add(x, x, x)]])
    assert calls["cuModuleLoadData"] == before + 1


def test_side_streams_wait_for_each_other(backend):
    x, a, b, y = ones(), vector("a"), vector("b"), vector("y", persistent=True)
    (step,) = backend.load([[add(x, x, a), add(x, x, b), add(a, b, y)]])
    step()
    assert (backend.read(y)() == 9).all()


def test_wgmma_kernels_load_through_tensor_maps_of_both_modes(backend):
    backend.driver.card = replace(backend.driver.card, multiprocessors=3)  # so that wgmma is chosen
    program = Layer(6, 12, 64, 128, 3, padding=1).unfused()
    compare(program, random_inputs(program), on=CudaBackend(backend.driver, "wgmma"))
    calls = install().calls
    assert calls["cuTensorMapEncodeTiled"] and calls["cuTensorMapEncodeIm2col"]


@pytest.fixture
def hopper():
    return open_cuda(0, "bf16", hopper=True, world=SINGLE_PROCESS)


def test_only_a_kernel_that_waits_gets_programmatic_edges(hopper):
    x, a, b, c, y = ones(), vector("a"), vector("b"), vector("c"), vector("y", persistent=True)
    (step,) = hopper.load([[add(x, x, a), add(a, a, b), add(a, x, c, waits=False), add(b, c, y)]])
    step()
    assert (hopper.read(y)() == 19).all()
    graph = install().last_executable
    index = list(graph.nodes).index
    edges = {(index(tail), index(head)): kind for (tail, head), kind in graph.edges.items()}
    assert edges == dict.fromkeys([(0, 1), (1, 3), (2, 3)], PROGRAMMATIC) | {(0, 2): ORDINARY}
    assert [node.priority for node in graph.nodes.values()] == [-2, -2, -2, -1]

    destroyed = install().calls["cuGraphExecDestroy"]
    del step
    assert install().calls["cuGraphExecDestroy"] == destroyed + 1


def test_the_stand_in_refuses_a_programmatic_edge_to_any_other(hopper, monkeypatch, capfd):
    monkeypatch.setattr(driver.sass, "waits_first", lambda cubin, kernel: True)
    x = ones()
    with pytest.raises(DeviceError, match=r"INVALID_VALUE.*cudacnn doctor"):
        hopper.load([[add(x, x, x), add(x, x, x, waits=False)]])
    assert "add would race" in capfd.readouterr().err


def test_libraries_other_tiers_and_older_drivers_get_an_ordinary_graph(hopper, backend):
    x, before = ones(), install().calls["cuStreamEndCapture"]
    twice = [add(x, x, x), add(x, x, x)]
    hopper.load([[*twice, Given((), (x,), [Collective(x, 64)])]])
    backend.load([twice])
    hopper.driver.cuda_major = 12
    CudaBackend(hopper.driver, "wgmma").load([twice])
    assert install().calls["cuStreamEndCapture"] == before


def test_a_failed_launch_ends_the_capture(hopper):
    x = ones()
    (launch,) = add(x, x, x).calls
    with pytest.raises(DeviceError):
        hopper.load([[Given((), (x,), [launch, replace(launch, grid=(1, 65536))])]])
    hopper.load([[add(x, x, x), add(x, x, x)]])[0]()
    assert (hopper.read(x)() == 9).all()


def test_one_rank_sums_through_nccl(backend):
    x, before = ones(), install().calls["ncclAllReduce"]
    backend.load([[Given((), (x,), [Collective(x, 64)])]])[0]()
    assert (backend.read(x)() == 1).all() and install().calls["ncclAllReduce"] == before + 1


def test_memory_of_a_finished_run_counts_as_free(backend):
    before = backend.free_bytes()
    gc.disable()
    try:
        weights = Arena([vector("weights", 2**20)])  # it and its parts refer to each other
        backend.read(weights.parts[0])()
        assert backend.free_bytes() <= before - 2**22
        del weights
        assert backend.free_bytes() == before
    finally:
        gc.enable()


def test_for_nsight_launches_are_named_and_sources_kept(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACNN_NSIGHT", str(tmp_path))
    ranges, push, calls = [], driver.nvtx.RangePush, install().calls

    def noted_push(name):
        ranges.append((name, calls["cuLaunchKernel"]))
        push(name)

    monkeypatch.setattr(driver.nvtx, "RangePush", noted_push)
    x, y = ones(), vector("y")
    (step,) = backend.load([[add(x, x, y), add(x, y, x)]])
    before = calls["cuLaunchKernel"]
    step()
    assert (backend.read(x)() == 7).all()
    assert ranges == [("Given y", before), ("Given x", before + 1)]
    (folder,) = tmp_path.iterdir()
    cubin = (folder / "main.cubin").read_bytes()
    assert b".debug_line" in cubin and str(folder).encode() in cubin
    assert "__global__" in (folder / "toys.cu").read_text()


@pytest.mark.parametrize("last, sizes", [((), "8, 8"), ((np.int32(0),), "8, 8, 4")])
def test_arguments_are_checked_against_the_cubin(backend, last, sizes):
    x = ones()
    (launch,) = add(x, x, x).calls
    with pytest.raises(KernelError, match=rf"\[8, 8, 8\] bytes, not \[{sizes}\]"):
        backend.load([[Given((), (x,), [replace(launch, arguments=(x, x, *last))])]])


@pytest.mark.parametrize("change, symptom", [
    ({"shared_bytes": 228 * 1024}, "too much shared memory"),
    ({"grid": (1, 65536)}, "bad grid"),
])  # fmt: skip
def test_a_launch_beyond_the_limits_is_refused(backend, change, symptom, capfd):
    x = ones()
    (launch,) = add(x, x, x).calls
    with pytest.raises(DeviceError):
        backend.load([[Given((), (x,), [replace(launch, **change)])]])
    assert symptom in capfd.readouterr().err
