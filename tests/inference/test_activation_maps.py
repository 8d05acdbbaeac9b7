import numpy as np
import pytest

from cudacnn.config import parse_config
from cudacnn.inference.activation_maps import ActivationMap
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers import Network
from cudacnn.layers.parameters import Weights
from cudacnn.layers.plan.lowering import operations
from cudacnn.report import pictures
from tests.kernels.harness import TIERS, backends
from tests.layers.cases import CASES

POOLED = "{type: Pooling, mode: average, global: true}, {name: head, type: SoftMax}"


def network_of(layers, shape=(1, 12, 12, 2)):
    network = Network(parse_config(f"data: {{}}\nnetwork: [{layers}]").layers, shape, 3)
    return network, network.initial_values(0, lambda: None)


def heat_of(network, values, image, label, backend=None):
    """The layers below the cut run on the CPU, and the rest on `backend`."""
    activation_map, cpu = ActivationMap(network, values, backend or CpuBackend()), CpuBackend()
    net = network.lower(1, Weights())
    net.weights.fill(net.parameters, values)
    cut = {name: net.outputs[name] for name in activation_map.inputs}
    for tensor in net.images, *cut.values():
        tensor.persistent = True
    [forward] = cpu.load([operations(net)])
    cpu.write(net.images, image[None])
    forward()
    return activation_map.heat({name: cpu.read(x)()[0] for name, x in cut.items()}, label)


def test_under_global_pooling_the_map_is_the_classic_one():
    network, values = network_of("{name: a, type: NIN, channels: 6, activation: relu}, " + POOLED)
    image = np.random.default_rng(0).standard_normal(network.shape)
    features = (image @ values["a.weight"][:, :, 0, 0].T).clip(0)
    for label in range(3):
        cam = (features @ values["head.weight"][label]).clip(0)
        heat = heat_of(network, values, image, label)
        np.testing.assert_allclose(heat * cam.max(), cam, atol=1e-5)


def test_under_a_dense_layer_each_place_has_its_own_weights():
    network, values = network_of("{type: Activation, function: relu}, {name: head, type: SoftMax}")
    values["head.weight"][1] = np.arange(288) == 3 * 12 + 7
    heat = heat_of(network, values, np.ones(network.shape), 1)
    assert np.argwhere(heat).tolist() == [[0, 3, 7]]


@pytest.mark.parametrize(
    "layers",
    [
        "{type: Pooling, mode: average, size: 5, stride: 1}",
        "{type: Pooling, mode: average, size: 3, stride: 2, padding: 1}",
        "{type: Pad, padding: 3}, {type: Pooling, mode: average, size: 3, stride: 3}",
        "{type: Crop, size: 24}, {type: Split, axis: width, part: 1}",
        "{type: One}, {type: Permute, order: [channels, width, height]}",
    ],
)
def test_the_map_lines_up_with_the_image(layers):
    network, values = network_of(f"{layers}, {POOLED}", (1, 32, 32, 1))
    values["head.weight"][:] = 1
    image = np.zeros(network.shape)
    image[0, 10, 22] = 1
    heat = heat_of(network, values, image, 0)[0]
    centre = np.tensordot(np.indices(heat.shape), heat, 2) / heat.sum()
    assert centre == pytest.approx([10, 22])


def test_a_transformers_map_is_on_the_patch_that_the_class_token_reads():
    network, values = network_of(
        "{type: PatchEmbedding, channels: 8, patch: 3}, {name: registers, type: Tokens, count: 4}, "
        "{name: class, type: Tokens}, {name: a, type: Attention, heads: 1, bias: false}, "
        "{type: FirstToken}, {type: SoftMax}",
        (1, 12, 15, 1),
    )
    image = np.zeros(network.shape)
    image[0, 3:6, 9:12] = 1
    heat = sum(heat_of(network, values, sign * image, 0)[0] for sign in (1, -1))
    assert np.tensordot(np.indices(heat.shape), heat, 2) / heat.sum() == pytest.approx([4, 10])


@pytest.mark.parametrize("name", CASES)
def test_every_layer_has_a_map_and_filters_or_does_without(name):
    network, values, images, _ = CASES[name].problem()
    if name == "fc first":
        assert not ActivationMap(network, values, CpuBackend()).layers
    else:
        heats = [heat_of(network, values, images[0], label) for label in range(3)]
        assert np.shape(heats) == (3, *network.shape[:3]) and np.max(heats) == 1
    assert bool(pictures.first_filters(network, values)) == CASES[name].first


@pytest.mark.slow
@pytest.mark.uses_gpu
@pytest.mark.parametrize("tier", TIERS)
def test_a_gpu_draws_the_same_map(tier):
    layers = (
        "{type: Conv, channels: 8, kernel: 3, activation: relu}, {type: Pooling}, {type: BatchNorm}"
    )
    network, values = network_of(
        f"{layers}, {{type: FC, units: 9, activation: gelu}}, {{type: SoftMax}}"
    )
    image = np.random.default_rng(0).standard_normal(network.shape)
    found, expected = (
        heat_of(network, values, image, 1, backend) for backend in (backends(tier)[0], CpuBackend())
    )
    assert expected.max() == 1
    np.testing.assert_allclose(found, expected, atol=0.03)
