"""`augment.sizes`: early stages of a run train on smaller images."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from tests import tiny
from tests.devices import assert_the_gpu_follows_the_cpu
from tests.training.engines import engine_of

SIZES = "augment.sizes=[{size: 4, stop: 0.25}, {size: 6, stop: 0.6}]"


@pytest.fixture
def config(tmp_path):
    """3 epochs of 4 steps, on images of 10 x 8."""
    return tiny.write_config(tmp_path, network=tiny.ANY_SIZE)


def input_heights(engine):
    """Of the batch that each phase's step makes, by the phase's first step."""
    return {
        start: next(op.y.shape[2] for op in phase.step if isinstance(op, ops.Augment))
        for start, phase in engine.phases.items()
    }


def test_each_stage_has_its_size_and_the_run_ends_at_full_size(config):
    assert input_heights(engine_of(config, SIZES)) == {0: 5, 3: 8, 7: 10}
    spans = "train.groups=[{match: conv, stop: 0.5}]"
    assert input_heights(engine_of(config, SIZES, spans)) == {0: 5, 3: 8, 6: 8, 7: 10}


@pytest.mark.parametrize("size", [8, 0.5])
def test_training_at_half_size_equals_training_on_images_of_that_size(cli, config, size):
    arrays = dict(np.load("tiny.npz"))
    doubled = {k: a.repeat(2, 1).repeat(2, 2) if a.ndim > 1 else a for k, a in arrays.items()}
    np.savez("doubled.npz", **doubled)
    same = config, "data.validation=0", "augment.flip=true"
    cli("train", *same, "--output", "small")
    half = "data.path=doubled.npz", f"augment.sizes=[{{size: {size}, stop: 1}}]"
    cli("train", *same, *half, "--output", "shrunk")
    shrunk, small = (tiny.tensors(run) for run in ("shrunk", "small"))
    for name in "conv.weight", "norm.running_var", "head.weight":
        np.testing.assert_allclose(shrunk[name], small[name], atol=1e-4)


def test_cutmix_mixes_labels_by_the_area_at_the_smaller_size(config):
    engine = engine_of(config, SIZES, "augment.cutmix=1")
    _, targets, views, _ = engine.batches.draw(0, range(2))
    top, bottom, left, right = np.moveaxis(views["box"][:, :, 1], -1, 0)
    assert (bottom.max(), right.max()) == (5, 4)
    shares = targets["weights"][..., 1] / targets["weights"].sum(2)
    np.testing.assert_allclose(shares, (bottom - top) * (right - left) / 20, 1e-5)


@pytest.mark.uses_gpu
def test_the_gpu_follows_the_cpu(cli, config):
    assert_the_gpu_follows_the_cpu(cli, config, SIZES, "augment.shift=1")


@pytest.mark.parametrize("overrides, message", [
    (["augment.sizes=[{size: 9, stop: 0.5}]"], "can only shrink images, and 9 is more than"),
    (["augment.sizes=[{size: 7, stop: 0.5}]", "augment.crop=2"], "can only shrink"),
    (["augment.sizes=[{size: 2, stop: 0.5}]"], "at a size of 2, layer `conv`: a 3x3 window"),
    (["augment.sizes=[{size: 4, stop: 0.5}, {size: 6, stop: 0.5}]"], "must `stop` after"),
    ([SIZES, "network.pool.global=false"], "layer `head`: its weights depend on the image's size"),
])  # fmt: skip
def test_sizes_that_cannot_work_are_refused(cli, config, overrides, message):
    assert message in cli("check", config, *overrides, status=2).stderr
