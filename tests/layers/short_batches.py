"""Steps whose last image is a filler, which fused and folded batch norms must leave out."""

from hypothesis import strategies as st

from tests.layers.cases import Case
from tests.layers.contract import assert_same_gradients

AFFINES = ["BatchNorm", "BatchNorm", "BatchNorm, statistics: running", "ChannelScale", "One"]


def short_batch(case, backend=None, fused=True):
    """The case's weights, and its step on five images, of which the last is only a filler."""
    values, batch = case.batch(backend, fused, count=5)
    backend = batch.backend
    step, targets = (backend.read(queue)() for queue in batch.plan.queues[:2])
    step["live"], targets["weights"][:, 4] = 4, 0
    backend.write(batch.plan.queues[0], step)
    backend.write(batch.plan.queues[1], targets)
    return values, batch


def unfused(case):
    return short_batch(case, fused=False)[1]


def results(batch, values):
    """The gradients, and the running statistics after the step."""
    gradients, parameters = batch.gradients(values), batch.state.network.parameters
    if loss_scale := batch.state.loss_scale:
        gradients = {n: each / loss_scale.initial["scale"][0] for n, each in gradients.items()}
    statistics = parameters.keys() - gradients.keys()
    return gradients | {n: batch.backend.read(batch.state.trained.full[n])() for n in statistics}


def check_against_unfused(case, tolerance, backend=None):
    """Returns the fused program."""
    values, fused = short_batch(case, backend)
    assert_same_gradients(results(fused, values), results(unfused(case), values), tolerance)
    return fused.program


@st.composite
def residual_graphs(draw):
    """Each unit is a convolution and an affine layer, and may add any earlier map of its size."""
    strides, unread, layers = {"in": 1}, set(), []
    for index in range(draw(st.integers(2, 5))):
        source = draw(st.sampled_from(list(strides)[::-1]))
        stride, kernel = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 3), (2, 3)]))
        window = f"kernel: {kernel}, stride: {stride}, padding: {kernel // 2}"
        same = [name for name, total in strides.items() if total == stride * strides[source]]
        addends = draw(st.lists(st.sampled_from(same), max_size=2)) if same else []
        inputs = [f"a{index}", *addends]
        activation = draw(st.sampled_from(["identity", "identity", "relu", "relu", "silu"]))
        last = "Combine, mode: sum, activation" if addends else "Activation, function"
        layers += [
            f"{{type: Conv, input: {source}, channels: 8, bias: {draw(st.booleans())}, {window}}}",
            f"{{name: a{index}, type: {draw(st.sampled_from(AFFINES))}}}",
            f"{{name: u{index}, inputs: {inputs}, type: {last}: {activation}}}",
        ]
        strides[f"u{index}"] = stride * strides[source]
        unread = unread - {source, *inputs} | {f"u{index}"}
    layers.append(f"{{type: Combine, mode: flatten, inputs: {sorted(unread)}}}")
    return Case(", ".join(layers), shape=(1, 7, 6, 8))
