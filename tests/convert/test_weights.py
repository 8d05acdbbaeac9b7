import json

import numpy as np
import pytest

from cudacnn.api.classifier import Classifier
from cudacnn.convert import convert_config
from cudacnn.convert.graph import connect, execution_order
from cudacnn.convert.syntax import read_blocks
from cudacnn.inference.model import Model
from cudacnn.runs.checkpoint import read_checkpoint
from tests.convert import original
from tests.convert.samples import EVERY_LAYER, HEAD, chain, convert, cudacnn

NUMBERS = np.random.default_rng(0).normal(0, 0.3, 40_000).round(6)
GREY = np.random.default_rng(1).integers(0, 256, (40, 28, 28, 1), np.uint8)


def write_numbers(folder, numbers):
    (path := folder / "checkPoint.txt").write_text("".join(f"{n:f} " for n in numbers))
    return path


def imported(folder, text, *options):
    (folder / "old.txt").write_text(text)
    count = convert_config(folder / "old.txt", folder / "new.yaml").network.parameter_count
    weights = write_numbers(folder, NUMBERS[:count])
    assert convert(folder, text, "--checkpoint", weights, *options) == 0
    return Model.open(folder / "new.safetensors", "cpu")


def output_of(model, layer, image):
    return model.activations(image[None, None], [layer])[-1][0, 0].transpose(2, 0, 1)


def scaled(image):
    return image.transpose(2, 0, 1) * 2.0 / 255 - 1


def every_layer(image):
    """The weighted layers run in breadth-first order, worked out by hand."""
    net = original.Weighted(NUMBERS)
    wide = original.leaky(net.convcfm(scaled(image)[:, 1:26, 1:26], 3, 4, 1))
    fork = original.pool(wide, 3, 2, largest=True)
    dense = original.tanh(net.fc(fork, 7)) * (1 - 0.25)
    depthwise = original.relu(net.conv(fork, 3, 0))
    mix = net.nin(fork, 3)  # it takes the NL_SIGMOID of `blur` above it, which does nothing
    even = net.local(mix, 2)
    side = net.fc(dense, 10)
    odd = original.tanh(net.local(original.lrn(depthwise, 2, 5, 0.7, 0.75), 3))
    gain = net.one(even)
    blur = original.pool(odd, 3, 2, largest=False)
    join = np.concatenate([blur.ravel(), dense, gain.ravel()])
    main = net.fc(original.leaky(net.fc(join, 6)) * (1 - 0.5), 10)
    return side, main, net.used


def test_every_layer_computes_what_the_original_did(tmp_path):
    model = imported(tmp_path, EVERY_LAYER)
    logits = model.activations(GREY[:3, None], [])
    for index, answer in enumerate(Classifier([model]).predict(GREY[:3])):
        *heads, used = every_layer(GREY[index])
        assert used == model.network.parameter_count
        for ours, expected in zip(logits, heads, strict=True):
            np.testing.assert_allclose(ours[index].ravel(), expected, atol=2e-5)
        mean = np.mean([original.softmax(head) for head in heads], 0)
        np.testing.assert_allclose(list(answer.probabilities.values()), mean, atol=1e-5)


@pytest.mark.parametrize("kind", ["max", "avr"])
@pytest.mark.parametrize("side", [7, 8])
@pytest.mark.parametrize(("size", "skip"), [(2, 2), (3, 1), (3, 2), (2, 3), (3, 3), (5, 2), (9, 9)])
def test_pooling_has_the_originals_windows(size, skip, side, kind, tmp_path):
    pooling = f"LAYER = POOLING; SIZE = {size}; SKIP = {skip}; POOLINGTYPE = {kind};"
    model = imported(tmp_path, chain(pooling, top=f"CHANNELS = 1; CROP = {28 - side};"))
    centre = slice((28 - side) // 2, (28 - side) // 2 + side)
    expected = original.pool(scaled(GREY[0])[:, centre, centre], size, skip, kind == "max")
    np.testing.assert_allclose(output_of(model, "l0", GREY[0]), expected, atol=1e-6)


@pytest.mark.parametrize(("span", "edge"), [(1, 0), (3, 1), (4, 2), (7, 0)])
def test_lrn_differs_only_where_it_says(span, edge, tmp_path, capsys):
    widen = "LAYER = NIN; KERNEL_AMOUNT = 6; WEIGHT_DECAY = 0;"
    norm = f"LAYER = LRN; LRN_K = 1; LRN_N = {span}; LRN_ALPHA = 2; LRN_BALTA = 0.75;"
    model = imported(tmp_path, chain(widen, norm, top="CHANNELS = 1; CROP = 24;"))
    expected = original.lrn(output_of(model, "l0", GREY[0]), 1, span, 2, 0.75)
    agrees = np.isclose(output_of(model, "l1", GREY[0]), expected, 1e-5, 1e-7).all((1, 2))
    assert agrees.tolist() == [edge <= channel < 6 - edge for channel in range(6)]
    assert (f"first and last {edge} channel(s) differ" in capsys.readouterr().out) == bool(edge)


@pytest.mark.parametrize(
    ("channels", "reader", "formula"),
    [
        (1, "chinese", lambda v, mean: (256 - v) / 256),
        (3, "cifar10", lambda v, mean: 2 * v - 2 * mean),
        (3, "cifar100", lambda v, mean: v / 128 - mean / 128),
    ],
)
def test_the_input_is_scaled_as_the_original_did(channels, reader, formula, tmp_path):
    text = chain("LAYER = BRANCHLAYER; OUTPUTS = a;", top=f"CHANNELS = {channels};")
    model = imported(tmp_path, text, "--scaling", reader)
    image = np.resize(GREY, model.preprocessing.shape[1:])
    expected = formula(image.astype(float), 255 * np.array([0.4914, 0.4822, 0.4465]))
    first_channel = expected[None, :, :, 0].repeat(channels, 0)
    np.testing.assert_allclose(output_of(model, "l0", image), first_channel, 1e-5, 1e-4)


@pytest.mark.parametrize("above, applied", [
    ("LAYER = POOLING; SIZE = 1; SKIP = 1;", lambda x: x),
    ("LAYER = POOLING; SIZE = 1; SKIP = 1; NON_LINEARITY = NL_TANH;", original.tanh),
    ("LAYER = LOCAL; KERNEL_SIZE = 1; WEIGHT_DECAY = 0; NON_LINEARITY = NL_LRELU;", original.leaky),
])  # fmt: skip
def test_a_nin_has_the_activation_of_the_latest_block_that_can_have_one(above, applied, tmp_path):
    nin = "LAYER = NIN; KERNEL_AMOUNT = 4; WEIGHT_DECAY = 0; NON_LINEARITY = NL_RELU;"
    text = chain(above, nin, "LAYER = ONE; WEIGHT_DECAY = 0;", nin, top="CHANNELS = 1; CROP = 24;")
    model = imported(tmp_path, text)
    arrays, x = model.checkpoint.arrays, output_of(model, "l2", GREY[0])
    linear = np.tensordot(arrays["l3.weight"][:, :, 0, 0], x, 1) + arrays["l3.bias"][:, None, None]
    assert (linear < 0).any()
    np.testing.assert_allclose(output_of(model, "l3", GREY[0]), applied(linear), atol=1e-5)


def test_a_colour_network_sees_only_red_and_exports(tmp_path):
    conv = "LAYER = CONVCFM; KERNEL_SIZE = 3; KERNEL_AMOUNT = 2; PADDING = 0; WEIGHT_DECAY = 0;"
    model = imported(tmp_path, chain(conv, top="CHANNELS = 3;"), "--scaling", "mnist")
    image = np.resize(GREY, (32, 32, 3))
    expected = original.Weighted(NUMBERS).convcfm(scaled(image)[[0, 0, 0]], 3, 2, 0)
    np.testing.assert_allclose(output_of(model, "l0", image), expected, atol=1e-5)
    assert cudacnn("export", tmp_path / "new.safetensors", tmp_path / "new.onnx") == 0


def test_without_a_checkpoint_the_network_is_as_it_was_written(tmp_path):
    (old := tmp_path / "old.txt").write_text(EVERY_LAYER.replace("CHANNELS = 1", "CHANNELS = 3"))
    layers = {layer.name: layer for layer in convert_config(old, old).config.layers}
    assert layers["wide"].inputs == ["data"]
    assert (layers["mix"].activation, layers["blur"].activation) == ("relu", "sigmoid")


def test_a_combine_layer_keeps_the_place_that_its_first_input_gave_it(tmp_path):
    one = "LAYER = ONE; WEIGHT_DECAY = 0;"
    (tmp_path / "old.txt").write_text(f"""[LAYER = DATA; NAME = data;]
        [{one} NAME = a; INPUT = data;] [{one} NAME = b; INPUT = data;]
        [{one} NAME = c; INPUT = b;] [LAYER = COMBINELAYER; NAME = join; INPUTS = a, b;]
        [{HEAD} NAME = late; INPUT = c;] [{HEAD} NAME = early; INPUT = join;]""")
    order = execution_order(connect(*read_blocks(tmp_path / "old.txt")))
    assert order == ["data", "a", "b", "join", "c", "early", "late"]


def test_other_commands_take_the_checkpoint(tmp_path, capsys):
    data, model, config = (tmp_path / name for name in ("own.npz", "new.safetensors", "new.yaml"))
    labels = np.arange(40) % 10
    np.savez(data, train_images=GREY, train_labels=labels, test_images=~GREY, test_labels=labels)
    answers = Classifier([imported(tmp_path, EVERY_LAYER, "--data", data)]).predict(~GREY)
    capsys.readouterr()
    assert cudacnn("test", model, "--vote", "--json", "--device", "cpu") == 0
    accuracy = np.mean([int(answer.label) for answer in answers] == labels)
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(accuracy)

    still = f"train.weights={model}", "train.epochs=1", "train.lr=0", "report=false"
    assert cudacnn("train", config, *still, "--output", tmp_path / "run", "--device", "cpu") == 0
    before, after = read_checkpoint(model), read_checkpoint(tmp_path / "run/last.safetensors")
    assert after.record.preprocessing == before.record.preprocessing
    np.testing.assert_array_equal(after.arrays["main.weight"], before.arrays["main.weight"])

    assert cudacnn("train", "--resume", model) == 2
    assert f"no training state; start a new run from it with train.weights={model}" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("0 " * 7849, [], "holds 7,849 numbers, but the network has 7,850 parameters"),
        ("0 " * 7851, [], "holds 7,851 numbers, but the network has 7,850 parameters"),
        ("0.1 -nan 0.2", [], "number 2 is not finite"),
        ("0.1 -1.#IND00", [], "should hold only numbers"),
        ("0", ["--dataset", "cifar100"], "old.txt:3: layer `l0`: the data has 100 classes"),
    ],
    ids=["short", "long", "nan", "text", "classes"],
)
def test_weights_that_do_not_fit_are_refused(content, options, message, tmp_path, capsys):
    (weights := tmp_path / "checkPoint.txt").write_text(content)
    assert convert(tmp_path, chain(), "--checkpoint", weights, *options) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("new.*"))
