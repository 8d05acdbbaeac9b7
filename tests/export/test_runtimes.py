"""Each backbone's export is right in other runtimes too, as the batch size changes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from cudacnn.config import load_config
from cudacnn.config.hub import BACKBONES
from cudacnn.layers import Network
from tests.export.answers import cpu_logits, exported, onnx_answers
from tests.layers import backbones

pytestmark = pytest.mark.slow
BATCHES = 1, 3, 2, 1
OPENCV = """
import cv2
net = cv2.dnn.readNetFromONNX(file)
def run(batch):
    net.setInput(batch)
    return net.forward()"""
OPENVINO = """
import openvino
net = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
def run(batch):
    return net(batch)[0]"""
RUNTIMES = {
    "opencv-python-headless<5": OPENCV,
    "opencv-python-headless>=5": OPENCV,
    "openvino": OPENVINO,
}
SCRIPT = """
import numpy as np
images = np.load("images.npy")
for file in "fp32.onnx", "fp16.onnx", "int8.onnx":
    exec({load!r})
    np.save(file, np.concatenate([run(images[:size]) for size in {batches}]))"""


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
    np.save(tmp_path / "images.npy", images[:, 0].transpose(0, 3, 1, 2).astype("f", "C"))
    expected = {}
    for weights in "fp32", "fp16", "int8":
        (tmp_path / f"{weights}.onnx").write_bytes(model := exported(network, values, weights))
        expected[weights] = np.concatenate([onnx_answers(model, images[:n]) for n in BATCHES])
    odds = np.exp(logits)
    np.testing.assert_allclose(expected["fp32"][1:4], odds / odds.sum(1)[:, None], rtol=1e-3)
    assert np.ptp(np.log(expected["fp32"]), axis=0).max() > 0.01  # or the images would not matter

    for package, load in RUNTIMES.items():
        script = SCRIPT.format(load=load, batches=BATCHES)
        environment = os.environ | {"PYTHONPATH": str(sites[package])}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
        for weights, answers in expected.items():
            actual = np.load(tmp_path / f"{weights}.onnx.npy")
            np.testing.assert_allclose(actual, answers, 1e-3, err_msg=f"{package}, {weights}")
