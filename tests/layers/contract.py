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


def check_against_finite_differences(case):
    network, values, images, labels = case.problem()
    batch = FixedBatch(network, CpuBackend("fp64"), images, labels)
    derivatives = list(finite_differences(batch, values, batch.gradients(values), 1e-5))
    assert [each for each in derivatives if not each.error <= 1e-5] == []
    assert len(derivatives) == len(batch.names)


def check_fused_against_unfused(case):
    network, values, images, labels = case.problem()
    fused, plain = (
        FixedBatch(network, CpuBackend("fp64"), images, labels, f) for f in (True, False)
    )
    assert_same_gradients(fused.gradients(values), plain.gradients(values), 1e-10)
    logits = inference_logits(fused, values), inference_logits(plain, values, fused=False)
    np.testing.assert_allclose(*logits, 1e-10, 1e-12)


def check_cuda_step(case):
    network, values, images, labels = case.problem()
    reference = FixedBatch(network, CpuBackend("fp64"), images, labels)
    batch = FixedBatch(network, next(iter(backends("plain"))), images, labels)
    assert_same_gradients(batch.gradients(values), reference.gradients(values), 2e-4)
    logits = (inference_logits(each, values) for each in (batch, reference))
    np.testing.assert_allclose(*logits, 2e-4, 2e-5)


def check_bf16_operations(case):
    network, values, images, labels = case.problem()
    device, reference = next(iter(backends("mma"))), CpuBackend("fp64")
    reference.precision = "bf16"  # so that it plans the same bf16 copies of the weights
    batch = FixedBatch(network, reference, images, labels)
    batch.state.upload(reference, values)
    findings = list(compare_operations(batch.program, reference, device))
    assert [finding for finding in findings if not finding.passed] == []
    assert ops.ConvWeightGradient.__name__ in {finding.operation for finding in findings}
