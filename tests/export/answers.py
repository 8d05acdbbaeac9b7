"""A network's probabilities from ONNX Runtime and from the CPU back end."""

import numpy as np
import onnx

from cudacnn.config import AugmentOptions
from cudacnn.data import Preprocessing
from cudacnn.export.model import Answering, to_onnx
from cudacnn.export.runtime import open_session
from cudacnn.inference.voting import VoteTotals
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers.parameters import Weights
from cudacnn.layers.plan.lowering import operations
from cudacnn.pipeline.transforms import InputTransform


def exported(network, values, weights="fp32"):
    channels = network.shape[3]
    as_is = Preprocessing(
        shape=network.shape, dtype="float32", full_scale=1.0, fit="crop",
        mean=(0.0,) * channels, std=(1.0,) * channels,
    )  # fmt: skip
    classes = [str(label) for label in range(network.classes)]
    answering = Answering(classes, np.full(len(classes), np.nan))
    return to_onnx(network, values, InputTransform(as_is, AugmentOptions()), answering, weights)


def onnx_answers(model, images):
    batch = np.moveaxis(images, -1, 1).astype(np.float32)
    batch = batch[:, :, 0] if batch.shape[2] == 1 else batch
    return open_session(model).run(["probabilities"], {"images": batch})[0]


def cpu_logits(network, values, images):
    net, backend = network.lower(len(images), Weights()), CpuBackend("fp64")
    net.weights.fill(net.parameters, values)
    for tensor in net.images, *(head.logits for head in net.heads):
        tensor.persistent = True
    backend.write(net.images, images)
    backend.load([operations(net)])[0]()
    return np.stack([backend.read(head.logits)()[:, 0, 0, 0] for head in net.heads])


def check_export(case):
    network, values, images, _ = case.problem()
    model = exported(network, values)
    onnx.checker.check_model(model, full_check=True)
    logits = cpu_logits(network, values, images)
    expected = VoteTotals.of(logits, np.ones(len(logits))).probabilities
    assert np.ptp(expected, axis=0).max() > 1e-3  # or the images would not matter
    np.testing.assert_allclose(onnx_answers(model, images), expected, rtol=1e-4)
