"""A start compiles as few kernels as it can, and uploads the data while it does."""

import threading
from unittest import mock

import pytest

from benchmarks.counts.cards import CARDS, IdleDriver
from cudacnn.config import load_config
from cudacnn.data.synthetic import dataset_like
from cudacnn.inference.model import Model
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.runs.checkpoint import read_checkpoint
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.weights.starting import starting_arrays
from tests import tiny


@pytest.fixture
def backend():
    """Runs nothing, and records the variants that it is asked for."""
    driver = IdleDriver(CARDS["h100"])
    driver.load = mock.Mock()
    return CudaBackend(driver, "mma")


def engine_of(recipe):
    config = load_config(recipe)
    dataset = dataset_like(config.data)
    return config, dataset, Engine(config, dataset, "bf16", streams=False)


def test_all_batch_norms_share_the_kernels_that_finish_their_sums(backend):
    backend.load(engine_of("resnet18")[2].programs)
    files = [call.args[0].file for call in backend.driver.load.call_args_list]
    for file in "common/partials.cu", "norm/statistics.cu", "norm/frozen_statistics.cu":
        assert files.count(file) == 1


def test_element_wise_passes_share_kernels_across_layers_and_image_sizes(backend):
    backend.load(engine_of("cifar10-fast")[2].programs)
    files = [call.args[0].file for call in backend.driver.load.call_args_list]
    assert files.count("elementwise/pointwise.cu") <= 5
    assert files.count("elementwise/pointwise_gradient.cu") <= 8


def test_the_images_are_uploaded_while_the_kernels_compile(backend):
    config, dataset, engine = engine_of("quickstart")
    uploaded, write_ahead = threading.Event(), backend.write_ahead

    def compile_after_the_upload(variant):
        assert uploaded.wait(60)

    def upload(tensor, *arguments):
        write_ahead(tensor, *arguments)
        if tensor is engine.feeds[None].store.tensor:
            uploaded.set()

    backend.driver.load.side_effect, backend.write_ahead = compile_after_the_upload, upload
    LoadedEngine(engine, backend, starting_arrays(config, dataset, engine.network))
    assert backend.driver.load.called


def test_ctrl_c_does_not_wait_for_kernels_that_have_not_begun(monkeypatch):
    monkeypatch.setattr(compiler, "core_count", lambda: 1)
    build = mock.Mock(side_effect=lambda variant: threading.Event().wait(0.05))
    with pytest.raises(KeyboardInterrupt):
        compiler.in_parallel(build, range(1000), mock.Mock(side_effect=KeyboardInterrupt))
    assert build.call_count < 1000


def test_a_new_count_of_images_compiles_nothing(cli, tmp_path, backend):
    config = tiny.write_config(tmp_path, train={"epochs": 1, "batch_size": 64})
    cli("train", config, "--device", "cpu", "--output", "run")
    model = Model(read_checkpoint(tmp_path / "run/last.safetensors"), backend)
    images = tiny.stripes(200, 0)[0][:, None]
    for count in 1, 200:
        model.features(images[:count])
    compiled = backend.driver.load.call_count
    for count in 2, 7, 17, 33, 50, 65, 199:
        assert len(model.features(images[:count])) == count
    assert backend.driver.load.call_count == compiled
