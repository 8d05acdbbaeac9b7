"""The checks that every layer must pass, each for one `Case`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cudacnn.diagnostics.gradcheck import FixedBatch, finite_differences
from cudacnn.diagnostics.selftest import compare_operations
from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers.plan import InferencePlan
from tests.kernels.harness import backends
from tests.layers.cases import linear


def torch_logits(case, values, images, training):
    p = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    x = torch.tensor(images).double().movedim(4, 1).squeeze(2)
    x = x if case.first else x * p["in.weight"] + p["in.bias"]
    return linear(case.torch(x, p | {"training": training}), p, "head"), p


def inference_logits(batch, values, fused=True):
    backend = batch.backend
    plan = InferencePlan(batch.state, batch.plan.source, batch.plan.options.batch, fused=fused)
    batch.state.upload(backend, values)
    backend.write(plan.views, backend.read(batch.plan.queues[2])()[0])
    for run in backend.load([plan.prepare, plan.forward]):
        run()
    return backend.read(plan.logits[-1])().reshape(plan.batch, -1)


def partial_gradients(batch, values, learning):
    """The gradients of a step in which only the `learning` parameters learn."""
    backend, state = batch.backend, batch.state
    tensors, parameters = state.by_name(state.gradients), state.network.parameters
    for tensor in tensors.values():
        backend.write(tensor, np.zeros(tensor.shape))
    state.upload(backend, values)
    backend.write(batch.plan.cursor, np.zeros(1, np.int32))
    backend.load([batch.plan.gradients(learning)])[0]()
    learned = (name for name in learning if name in batch.names)
    return {name: parameters[name].to_saved(backend.read(tensors[name])()) for name in learned}


def assert_same_gradients(found, expected, tolerance):
    largest = max(abs(gradient).max() for gradient in expected.values())
    for name, gradient in found.items():
        floor = tolerance * max(abs(expected[name]).max(), 1e-2 * largest)
        np.testing.assert_allclose(gradient, expected[name], tolerance, floor, False, name)


def check_against_pytorch(case):
    network, values, images, labels = case.problem()
    batch = FixedBatch(network, CpuBackend("fp64"), images, labels)
    logits, p = torch_logits(case, values, images, training=True)
    loss = F.cross_entropy(logits, torch.tensor(labels))
    loss.backward()
    assert batch.loss(values) == pytest.approx(loss.item(), rel=1e-6)
    assert_same_gradients(
        batch.gradients(values), {n: p[n].grad.numpy() for n in batch.names}, 1e-6
    )
    expected, _ = torch_logits(case, values, images, training=False)
    np.testing.assert_allclose(inference_logits(batch, values), expected.detach(), 1e-9, 1e-11)


def check_against_finite_differences(case, count=3):
    values, batch = case.batch(count=count)
    derivatives = list(finite_differences(batch, values, batch.gradients(values), 1e-5))
    assert [each for each in derivatives if not each.error <= 1e-5] == []
    assert len(derivatives) == len(batch.names)


def check_fused_against_unfused(case):
    (values, fused), (_, plain) = case.batch(), case.batch(fused=False)
    assert_same_gradients(fused.gradients(values), plain.gradients(values), 1e-10)
    logits = inference_logits(fused, values), inference_logits(plain, values, fused=False)
    np.testing.assert_allclose(*logits, 1e-10, 1e-12)


def check_cuda_step(case):
    (values, batch), (_, reference) = case.batch(backends("plain")[0]), case.batch()
    assert_same_gradients(batch.gradients(values), reference.gradients(values), 2e-4)
    logits = (inference_logits(each, values) for each in (batch, reference))
    np.testing.assert_allclose(*logits, 2e-4, 2e-5)


def check_bf16_operations(case):
    device, reference = backends("mma")[0], CpuBackend("fp64")
    reference.precision = "bf16"  # so that it plans the same bf16 copies of the weights
    values, batch = case.batch(reference)
    batch.state.upload(reference, values)
    findings = list(compare_operations(batch.program, reference, device))
    assert [finding for finding in findings if not finding.passed] == []
    assert ops.ConvWeightGradient.__name__ in {finding.operation for finding in findings}
