"""A layer written in primitives is right on both back ends and in ONNX, or is refused."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import constant
from cudacnn.layers import LAYER_TYPES, NetworkError, moves, primitives
from cudacnn.layers.plan.lowering import PlanError
from tests.export.answers import check_export
from tests.layers import contract
from tests.layers.custom import CUSTOM, SPATIAL, Custom, case_of

QUICK_ON_CUDA = ["computed_scale", "position_embedding", "excitation_by_gather"]
ON_CUDA = [pytest.param(n, marks=() if n in QUICK_ON_CUDA else pytest.mark.slow) for n in CUSTOM]


@pytest.fixture(autouse=True, scope="module")
def registered():
    LAYER_TYPES["Custom"] = Custom
    yield
    del LAYER_TYPES["Custom"]


@pytest.mark.parametrize("name", CUSTOM)
def test_is_right_on_the_cpu_and_in_onnx(name):
    case = CUSTOM[name]
    if case.torch:
        contract.check_against_pytorch(case)
    contract.check_against_finite_differences(case)
    contract.check_fused_against_unfused(case)
    check_export(case)


@pytest.mark.parametrize("name", ON_CUDA)
def test_is_right_on_cuda(name):
    contract.check_cuda_step(CUSTOM[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", CUSTOM)
def test_is_right_in_bf16(name):
    contract.check_bf16_operations(CUSTOM[name])


@pytest.mark.parametrize("name", ["instance_norm", "learned_row", "a_parameter_in_every_stage"])
def test_a_batch_of_one_is_not_taken_for_a_parameter(name):
    contract.check_against_finite_differences(CUSTOM[name], count=1)


def test_each_dropout_has_its_own_mask_and_the_first_keeps_the_salt_of_old_checkpoints():
    program = CUSTOM["two_dropouts"].batch()[1].program
    first, second = (op.dropout.salt for op in program if getattr(op, "dropout", None))
    assert first == zlib.crc32(b"a") >> 2 | 1 << 16 and second != first


def convolve(self, net, x, window, grid):
    return net.conv(x, net.filters(self.square_filters(x)), None, window, grid)


MISTAKES = {
    "6x4x3 and 5 do not broadcast": lambda self, net, x: net.add(x, self.learned(net, 5)),
    "do not broadcast": lambda self, net, x: net.merge(x, self.learned(net, 6, 3, 4), "max"),
    "filters can only be convolved": lambda self, net, x: net.apply(
        net.filters(self.square_filters(x)), "tanh"
    ),
    "net.constant": lambda self, net, x: net.add(x, constant("c", np.ones(x.shape))),
    "nothing computes": lambda self, net, x: net.add(x, x.like("stray")),
    "its window has 9 taps": lambda self, net, x: convolve(
        self, net, x, ops.Window((1, 3, 3)), (1, 2, 1)
    ),
    "windows do not fit": lambda self, net, x: convolve(self, net, x, ops.Window(), (1, 9, 9)),
    "hold no pixel": lambda self, net, x: net.pool(x, ops.Pooling("max", ops.Window()), (1, 5, 3)),
    "reaches outside": lambda self, net, x: net.gather([x], np.full((1, 1, 1, 1), 72)),
    "cannot slice": lambda self, net, x: net.rearrange([x], moves.Slice(0, 4, 8)),
    "Concat joins several": lambda self, net, x: net.rearrange([x, x], moves.FLATTEN),
    "declared twice": lambda self, net, x: net.add(self.learned(net, 6), self.learned(net, 1)),
    "takes two tensors and no weights": lambda self, net, x: net.merge(x, x, "product", (2, 1)),
    "`mish` is not one of": lambda self, net, x: net.apply(x, "mish"),
    "the axes are": lambda self, net, x: net.reduce(x, "mean", ["batch"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_with_the_name_of_its_layer(message):
    with pytest.raises(NetworkError, match=f"layer `a`: .*{message}"):
        case_of_lambda(MISTAKES[message]).build()


def case_of_lambda(body):
    body.__name__ = "anonymous"
    return case_of(body)


def test_a_primitive_without_rules_is_refused_when_planned():
    class Novel(primitives.Unary):
        pass

    case = case_of_lambda(lambda self, net, x: net.record(Novel(x)))
    with pytest.raises(PlanError, match=r"layer `a`: Novel has no rule in layers/plan/autodiff"):
        case.batch()
    with pytest.raises(PlanError, match="layer `a`: Novel has no rule in cudacnn/export"):
        check_export(case)


def test_an_input_that_a_rule_leaves_out_is_refused_when_planned():
    def body(self, net, x):
        mean = self.learned(net, x.channels)
        return net.record(primitives.BatchNorm(x, None, None, 1e-5, mean, mean, None))

    with pytest.raises(PlanError, match=r"cannot be differentiated with respect to `a\.p`"):
        case_of(body).batch()


BLUR = ops.Window((1, 3, 3), padding=(0, 1, 1))
STEPS = {
    "add": lambda net, a, b: net.add(a, b),
    "multiply": lambda net, a, b: net.multiply(a, b),
    "subtract": lambda net, a, b: net.merge(a, b, weights=(1, -0.5)),
    "tanh": lambda net, a, b: net.apply(a, "tanh"),
    "gelu": lambda net, a, b: net.apply(a, "gelu"),
    "dropout": lambda net, a, b: net.dropout(a, 0.3),
    "mean": lambda net, a, b: net.reduce(a, "mean", SPATIAL),
    "channel sum": lambda net, a, b: net.reduce(a, "sum", ["channels"]),
    "blur": lambda net, a, b: net.pool(
        a, ops.Pooling("average", BLUR), net.per_image(a).shape[1:4]
    ),
}
OPERANDS = st.sampled_from([-1, -1, -1, -2, 0, 1, 1, 2, 3, 4])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), OPERANDS, OPERANDS), min_size=3, max_size=7)
)
def test_a_random_layer_has_the_right_gradients(steps):
    def body(self, net, x):
        shapes = [(6,), (6, 4, 3), (1,)]
        learned = [self.learned(net, *shape, role=f"p{i}") for i, shape in enumerate(shapes)]
        values = [x, *learned, convolve(self, net, x, ops.Window(), x.shape[1:4])]
        for step, a, b in steps:
            values.append(STEPS[step](net, values[a], values[b]))
        return net.add(net.apply(values[-1], "tanh"), x)

    contract.check_against_finite_differences(case_of(body))
    contract.check_fused_against_unfused(case_of(body))
