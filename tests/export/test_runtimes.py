"""Each backbone's export is right in other runtimes too, as the batch size changes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cudacnn
from cudacnn.config import load_config
from cudacnn.config.hub import BACKBONES
from cudacnn.export.runtime import open_session
from cudacnn.layers import Network
from tests import tiny
from tests.export.answers import cpu_logits, exported, onnx_answers
from tests.layers import backbones

pytestmark = pytest.mark.slow
BATCHES = 1, 3, 2, 1
OPENCV = """
import cv2
net = cv2.dnn.readNetFromONNX(file)
def run(batch, name):
    net.setInput(batch)
    return net.forward(name)"""
OPENVINO = """
import openvino
net = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
def run(batch, name):
    return net(batch)[name]"""
RUNTIMES = {
    "opencv-python-headless<5": OPENCV,
    "opencv-python-headless>=5": OPENCV,
    "openvino": OPENVINO,
}
SCRIPT = """
import numpy as np
images = np.load("images.npy")
for file, names in {outputs}.items():
    exec({load!r})
    for name in names:
        results = [run(images[:size], name).reshape(size, -1) for size in {batches}]
        np.save(file + name, np.concatenate(results))"""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Each runtime in a folder of its own. Without its dependencies, OpenVINO has no telemetry."""
    pip, sites = [sys.executable, "-m", "pip"], {}
    probe = [*pip, "index", "versions", "openvino", "--retries=0", "--timeout=10"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no package index can be reached")
    for package in RUNTIMES:
        sites[package] = tmp_path_factory.mktemp("site")
        options = "--quiet", "--no-compile", "--no-deps", f"--target={sites[package]}"
        subprocess.run([*pip, "install", *options, package], check=True)
    return sites


def check_runtimes(sites, folder, images, files):
    """Compares every output of those files with ONNX Runtime's."""
    np.save(folder / "images.npy", images := images.transpose(0, 3, 1, 2).astype("f", "C"))
    sessions = {file: open_session((folder / file).read_bytes()) for file in files}
    outputs = {file: [o.name for o in session.get_outputs()] for file, session in sessions.items()}
    for package, load in RUNTIMES.items():
        script = SCRIPT.format(load=load, batches=BATCHES, outputs=outputs)
        environment = os.environ | {"PYTHONPATH": str(sites[package])}
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
        for file, session in sessions.items():
            batches = [session.run(None, {"images": images[:size]}) for size in BATCHES]
            for name, *parts in zip(outputs[file], *batches, strict=True):
                actual, where = np.load(folder / f"{file}{name}.npy"), f"{package}, {file}, {name}"
                expected = np.concatenate(parts, dtype=float).reshape(sum(BATCHES), -1)
                np.testing.assert_allclose(actual.astype(float), expected, 1e-3, err_msg=where)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_runtime_agrees(name, sites, tmp_path):
    network = Network(load_config(name).layers, (1, 56, 56, 3), 10)
    values = backbones.weights({key: each.shape for key, each in network.parameters.items()})
    images = np.random.default_rng(0).standard_normal((max(BATCHES), 1, 56, 56, 3))
    # With random weights, some backbones barely tell faint images apart.
    for _ in range(12):
        if np.ptp(logits := cpu_logits(network, values, images)[0], axis=0).max() > 0.03:
            break
        images *= 2
    files = {f"{weights}.onnx": weights for weights in ("fp32", "fp16", "int8")}
    for file, weights in files.items():
        (tmp_path / file).write_bytes(exported(network, values, weights))
    answers, odds = onnx_answers((tmp_path / "fp32.onnx").read_bytes(), images), np.exp(logits)
    np.testing.assert_allclose(answers, odds / odds.sum(1)[:, None], rtol=1e-3)
    assert np.ptp(np.log(answers), axis=0).max() > 0.01  # or the images would not matter
    check_runtimes(sites, tmp_path, images[:, 0], files)


@pytest.mark.parametrize("multilabel", [False, True])
def test_class_weights_thresholds_and_unknown_agree_too(sites, tmp_path, multilabel):
    images, classes = tiny.stripes(90, 0)
    labels = np.eye(3, dtype=bool)[classes] if multilabel else classes
    weighted = {"class_weights": {"1": 4}}
    config = tiny.write_config(tmp_path, data={"multilabel": multilabel}, train=weighted)
    run = cudacnn.train(config, images=images, labels=labels, output=tmp_path / "run")
    cudacnn.load(run).export(tmp_path / "m.onnx", recall={"0": 0.9}, unknown=True)
    tinted = images[classes == 2][0] * [1, 0.2, 0.6]  # a stranger, by its colour
    shown = np.stack([images[classes == 1][0], tinted, images[classes == 0][0]])
    check_runtimes(sites, tmp_path, shown / 255, ["m.onnx"])
