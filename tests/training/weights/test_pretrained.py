import contextlib
import json
import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cudacnn
from benchmarks.torch_networks import resnet
from cudacnn.config import load_config
from cudacnn.diagnostics.gradcheck import FixedBatch
from cudacnn.errors import InputError
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers import Network
from cudacnn.training.weights.pretrained import Pretrained, load_pretrained
from tests import tiny
from tests.layers.contract import inference_logits


def assert_gives_pytorchs_logits(depth, weights):
    config = load_config(f"resnet{depth}", [f"train.weights={weights}"])
    network = Network(config.layers, (1, 40, 40, 3), 1000)
    pretrained = load_pretrained(config, config.train.weights)
    values = pretrained.parameters_for(config, network, tuple(map(str, range(1000))))
    theirs = resnet(depth).eval()
    theirs.load_state_dict({name: torch.tensor(array) for name, array in pretrained.arrays.items()})
    images = np.random.default_rng(0).standard_normal((2, 1, 40, 40, 3), np.float32)
    expected = theirs(torch.tensor(images)[:, 0].movedim(3, 1)).detach().numpy()
    found = inference_logits(FixedBatch(network, CpuBackend(), images, np.zeros(2, int)), values)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
    return pretrained


@pytest.mark.parametrize("depth", [18, 50])
def test_an_imported_resnet_gives_pytorchs_logits(tmp_path, depth):
    torch.manual_seed(0)
    network = resnet(depth)
    network(torch.randn(4, 3, 40, 40))  # moves the running statistics
    save_file(network.state_dict(), tmp_path / "weights.safetensors")
    assert_gives_pytorchs_logits(depth, tmp_path / "weights.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("depth", [18, 50])
def test_a_resnet_from_the_hub_gives_pytorchs_logits(depth):
    pretrained = assert_gives_pytorchs_logits(depth, f"timm/resnet{depth}.a1_in1k")
    assert pretrained.mean == (0.485, 0.456, 0.406)


def test_fine_tuning_keeps_what_is_frozen_and_renews_the_head(cli, tmp_path):
    config = tiny.write_config(tmp_path, network=tiny.WITH_NORM)
    cli("train", config, "--output", "first")
    images, labels = tiny.stripes(40, 3)
    tests = {"test_images": images[:1], "test_labels": [True]}
    np.savez("two.npz", train_images=images // 2, train_labels=labels == 0, **tests)
    frozen = "train.groups=[{match: [conv, norm], frozen: true}]"
    done = cli(
        "train", config, "data.path=two.npz", "train.weights=first", frozen, "--output", "second"
    )
    assert "new layers: head" in done.stderr
    first, second = load_file("first/best.safetensors"), load_file("second/last.safetensors")
    same = {name for name in second if ":" not in name and torch.equal(first[name], second[name])}
    assert same == {name for name in first if name.startswith(("conv", "norm")) and ":" not in name}
    assert second["head.weight"].shape == (2, 12)
    assert cudacnn.load("second").preprocessing.mean == cudacnn.load("first").preprocessing.mean


def with_layer(position, **layer):
    return f"network={json.dumps([*tiny.NETWORK[:position], layer, *tiny.NETWORK[position:]])}"


def test_a_new_head_and_another_spelling_of_the_same_trunk_are_accepted(cli, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 1})
    cli("train", config, "--output", "first")
    for changes, new_layers in (
        ([with_layer(3, type="FC", name="new", units=12)], "new"),
        ([with_layer(2, type="Dropout"), "network.dense.dropout=0", "network.conv.lr=0"], "none"),
        (
            [with_layer(1, type="Activation", function="relu"), "network.conv.activation=identity"],
            "none",
        ),
        (
            ["network.conv.kernel=[3,3]", "network.conv.padding=valid", "network.pool.stride=2"],
            "none",
        ),
    ):
        message = cli("train", config, "train.weights=first", *changes).stderr
        assert f"/first/best.safetensors; new layers: {new_layers}\n" in message


@pytest.mark.parametrize("architecture, changes, cause", [
    ("resnet18", [], None),
    ("resnet18", ["network=resnet34"], r"they lack `layer1\.2\.conv1\.weight`"),
    ("resnet18", ["network.conv1.stride=1"], "for resnet18, and `conv1` has stride 1 here, but 2"),
    ("resnetblur18", [], "for resnetblur18, and this is resnet18"),
    ("resnetblur18", ["network.maxpool.mode=average"], None),
])  # fmt: skip
def test_a_hub_model_must_be_of_the_networks_architecture(architecture, changes, cause):
    shapes = Network(load_config("resnet18").layers, (1, 64, 64, 3), 1000).parameters
    arrays = {name: np.zeros(each.shape, np.float32) for name, each in shapes.items()}
    config = load_config("resnet18", changes)
    network = Network(config.layers, (1, 64, 64, 3), 2)
    with pytest.raises(InputError, match=cause) if cause else contextlib.nullcontext():
        Pretrained("hub", arrays, architecture=architecture).parameters_for(
            config, network, ("a", "b")
        )


def test_weights_for_another_network_are_refused(cli, tmp_path):
    config = tiny.write_config(tmp_path)
    cli("train", config, "--output", "first")
    for change, cause in (
        ("network.conv.name=other", "no place for `conv.weight`"),
        ("network.dense.units=5", "(5,"),
        ("network.conv.bias=false", "no place for `conv.bias`"),
        ("network.conv.activation=tanh", "`conv` has activation tanh here, but relu there"),
        ("network.pool.mode=average", "`pool` has mode average here, but max there"),
        (with_layer(2, type="BatchNorm", name="new"), "they lack `new.weight`"),
        (with_layer(2, type="Activation", function="tanh"), "the layers that lead to `dense`"),
        ("train.weights=a/b.safetensors", "neither a file nor"),
    ):
        assert cause in cli("train", config, "train.weights=first", change, status=2).stderr


def test_continuing_with_fewer_classes_names_the_lost_ones(cli, tmp_path):
    config = tiny.write_config(tmp_path)
    tiny.save_photos(tmp_path / "old", 30, 0, ("cat", "dog", "fox"))
    tiny.save_photos(tmp_path / "new", 30, 1, ("cat", "dog", "dog"))
    cli("train", config, "data.path=old", "--output", "base")
    said = cli("train", config, "data.path=new", "train.weights=base").stderr
    assert "no images of `fox`," in said
    [advice] = shlex.split(said.partition("together: ")[2].splitlines()[0])
    assert load_config(config, [advice]).data.path == [str(tmp_path / p) for p in ("old", "new")]
    assert "no images of" not in cli("train", config, "data.path=old", "train.weights=base").stderr
