import json
import re
import runpy
import sys
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import onnx
import pytest

import cudacnn
from cudacnn.config import load_config
from cudacnn.data import download
from cudacnn.errors import InputError
from cudacnn.kernels.ops import FunctionName
from cudacnn.layers import LAYER_TYPES, Network
from tests import tiny
from tests.data.decode.pictures import UNITS
from tests.export.answers import check_export, exported, onnx_answers
from tests.layers.cases import CASES, VOLUME, Case, a

DOCS = Path(__file__).parents[2] / "docs" / "export.md"

# Where ONNX, or ONNX Runtime's optimiser, is more restricted than a layer.
AWKWARD = {
    "zeros before a max": Case("{type: Pad, padding: 1}, " + a("Pooling, size: 3")),
    "zeros before a mean": Case("{type: Pad, padding: 2}, " + a("Pooling, mode: average, size: 3")),
    **{
        f"{mode} {name}": Case(a(f"Pooling, mode: {mode}, {options}"), shape=shape)
        for mode in ("max", "min", "average", "sum")
        for name, options, shape in (
            ("past its kernel", "size: 3, stride: 2, dilation: 3, padding: 3", (1, 7, 6, 2)),
            ("with a short ceil", "size: 2, stride: 3, padding: 1, ceil: true", (1, 7, 5, 2)),
            ("of a padded volume", "size: 2, padding: same, ceil: true", VOLUME),
            ("of a whole volume", "global: true", VOLUME),
        )
    },
    "lrn of a volume": Case(a("LRN, size: 3, alpha: 0.5"), shape=VOLUME),
    "lrn of a vector": Case("{type: FC, units: 3}, " + a("LRN, size: 7, alpha: 0.5")),
    "lrn that only scales": Case(a("LRN, alpha: 0, k: 2")),
    "norm of a vector": Case("{type: FC, units: 4}, " + a("BatchNorm, bias: false")),
    "local volume": Case(a("LocalConnect, kernel: 2, stride: 2, channels: 3"), shape=VOLUME),
    "local strided": Case(a("LocalConnect, kernel: 1, stride: 2, bias: false")),
    "volume to image": Case(a("Conv, channels: 3, kernel: [5, 2, 2]"), shape=VOLUME),
    "image to volume": Case(a("Conv, channels: 3, kernel: [1, 2, 2], padding: [1, 0, 0]")),
    "stacked": Case(a("Combine, inputs: [in, in], axis: depth")),
    "padded vector": Case("{type: FC, units: 4}, " + a("Pad, padding: 1")),
    "permuted volume": Case(a("Permute, order: [depth, width, channels, height]"), shape=VOLUME),
    "recurrent volume": Case(a("GRU, units: 3, output: sequence"), shape=VOLUME),
    "named as the ends": Case("{name: images, type: One}, {name: probabilities, type: One}"),
}


@pytest.mark.parametrize("name", CASES | AWKWARD)
def test_each_layer_matches_the_cpu(name):
    check_export((CASES | AWKWARD)[name])


def test_the_cases_cover_every_layer_and_function():
    layers = [layer for case in CASES.values() for layer in case.build().layers]
    assert {type(layer).__name__ for layer in layers} == set(LAYER_TYPES)
    assert {getattr(layer, "activation", "") for layer in layers} >= set(get_args(FunctionName))


def test_a_resnet_is_an_ordinary_graph():
    network = Network(load_config("resnet18", []).layers, (1, 64, 64, 3), 3)
    values = {name: np.ones(each.shape, np.float32) for name, each in network.parameters.items()}
    graph = onnx.shape_inference.infer_shapes(exported(network, values)).graph
    assert {node.op_type for node in graph.node} == {
        *("Sub", "Div", "Conv", "Relu", "MaxPool", "Add"),
        *("GlobalAveragePool", "Flatten", "Gemm", "Softmax"),
    }
    assert {len(value.type.tensor_type.shape.dim) for value in graph.value_info} == {2, 4}


def test_recurrent_weights_are_stored_once():
    network, values, _, _ = Case(a("LSTM, units: 32"), shape=(1, 20, 8, 1)).problem()
    constants = onnx.load_from_string(exported(network, values)).graph.initializer
    assert sum(list(constant.dims) == [128, 32] for constant in constants) == 1


@pytest.fixture
def run(tmp_path):
    config = tiny.write_config(tmp_path, network=tiny.WITH_NORM, augment={"crop": [3, 1]})
    return cudacnn.train(config, output=tmp_path / "run", device="cpu")


def test_the_file_crops_and_normalises_as_predict_does(cli, run):
    assert "on 32 real and 4 random images" in cli("export", run, "m.onnx").stdout
    for count in 1, 5:
        images, _ = tiny.stripes(count, 7)
        expected = tiny.probabilities(cudacnn.load(run, "cpu").predict(images))
        actual = onnx_answers(Path("m.onnx").read_bytes(), images[:, None] / 255)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_wide_volumes_export(cli, tmp_path):
    images = np.random.default_rng(0).integers(0, 4096, (12, 6, 7, 8, 2), np.uint16)
    np.savez("v.npz", train_images=images, train_labels=np.arange(12) % 2)
    config = tiny.write_config(tmp_path, data={"path": "v.npz"}, augment={"crop": 1})
    cli("train", config, "--output", "run")
    cli("export", "run", "m.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}
    assert (metadata["input_shape"], metadata["full_scale"]) == ("[2, 6, 7, 8]", "4095.0")


@pytest.fixture
def documented_script(empty_folder, monkeypatch, capsys):
    """Runs the manual's script on m.onnx and a photo, and returns the probabilities."""
    Path("label.py").write_text(re.search("```python\n(.*?)```", DOCS.read_text("utf-8"), re.S)[1])

    def label(photo):
        monkeypatch.setattr(sys, "argv", ["label.py", "m.onnx", str(photo)])
        capsys.readouterr()
        runpy.run_path("label.py")
        return json.loads(capsys.readouterr().out)

    return label


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_documented_script_reproduces_predict(cli, tmp_path, documented_script, fit, channels):
    rng, photos = np.random.default_rng(0), []
    for number, size in enumerate([(31, 50), (47, 22), (5, 9), (12, 10)] * 2):
        photos.append(tmp_path / "photos" / ("cat", "猫")[number // 4] / f"{number}.png")
        photos[-1].parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(photos[-1]), rng.integers(0, 256, (*size, 3), np.uint8))
    data = {"path": "photos", "size": [12, 10], "fit": fit, "channels": channels}
    cli("train", tiny.write_config(tmp_path, data=data, augment={"crop": 1}), "--output", "run")
    cli("export", "run", "m.onnx")
    for photo in photos[:4]:
        expected = cli.json("predict", "run", photo)["probabilities"]
        assert documented_script(photo) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("units", UNITS)
def test_the_documented_script_converts_pixels_as_predict_does(documented_script, units):
    images, labels = tiny.stripes(30, 0)
    config = tiny.write_config(Path(), data={"size": 10, "fit": "pad"})
    run = cudacnn.train(config, images=UNITS[units](images), labels=labels)
    model = cudacnn.load(run)
    model.export("m.onnx")
    compared = []
    for given in "bytes", "12-bit", "16-bit", "unit" if units == "CT" else units:
        cv2.imwrite("a.tif", UNITS[given](images[0])[..., ::-1])
        try:
            [expected] = model.predict("a.tif")
        except InputError:
            if given == "bytes":
                with pytest.raises(SystemExit):
                    documented_script("a.tif")
        else:
            assert documented_script("a.tif") == pytest.approx(expected.probabilities, abs=1e-4)
            compared.append(given)
    assert compared


def test_a_wrong_export_leaves_the_old_file(cli, run, monkeypatch):
    cli("export", run, "m.onnx")
    old = Path("m.onnx").read_bytes()
    monkeypatch.setattr("cudacnn.export.pointwise._apply", lambda function, x, graph: x)
    assert "nothing was written" in cli("export", run, "m.onnx", status=1).stderr
    assert Path("m.onnx").read_bytes() == old


def test_it_does_without_the_data(cli, run):
    Path("tiny.npz").unlink()
    result = cli("export", run, "m.onnx")
    assert "random images only" in result.stderr and "on 4 random images" in result.stdout


def test_it_never_downloads(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "_download", lambda *_: pytest.fail("it downloads"))
    config = tiny.write_config(tmp_path, data={"dataset": "mnist", "path": None})
    download.folder_of("mnist").mkdir(parents=True)
    Path("tiny.npz").rename(download.folder_of("mnist") / "tiny.npz")
    cli("train", config, "--output", "run")
    assert "32 real" in cli("export", "run", "m.onnx").stdout
    Path("cache").rename("gone")
    assert "mnist is not on this machine" in cli("export", "run", "m.onnx").stderr


def test_it_never_overwrites_a_checkpoint(cli, run):
    before = (run / "best.safetensors").read_bytes()
    Path("odd.onnx").write_bytes(before)
    assert "exists and is not" in cli("export", run, "odd.onnx", status=2).stderr
    assert Path("odd.onnx").read_bytes() == before
    cli("export", run, "no/m.onnx", status=2)
