"""A whole ONNX model: the crop, the normalisation, the network, and how to prepare its input."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from cudacnn.data import Preprocessing
from cudacnn.data.preprocessing.levels import white_for
from cudacnn.errors import InputError
from cudacnn.export import movement, normalization, pointwise, sliding  # noqa: F401 (they register the rules)
from cudacnn.export.graph import IMAGE, VOLUME, OnnxGraph, along, per_channel, translate
from cudacnn.layers import DATA, Network
from cudacnn.layers.parameters import Shape, Weights
from cudacnn.pipeline.transforms import InputTransform

INPUT, OUTPUT = "images", "probabilities"
OPSET, IR_VERSION = 17, 8  # old enough for most runtimes
PIXEL_TYPES = ("uint8", "uint16", "float32")
FITS = {
    "crop": "cut the largest centred part that has the input's proportions, then resize it",
    "pad": "resize the whole image to fit inside the input, and centre it on zeros",
    "stretch": "resize the whole image to the input's height and width",
}


def to_onnx(
    network: Network,
    arrays: Mapping[str, np.ndarray],
    transform: InputTransform,
    classes: Sequence[str],
) -> bytes:
    net = network.lower(1, Weights())
    net.weights.fill(net.parameters, arrays)
    graph, (depth, height, width, channels) = OnnxGraph(net), transform.preprocessing.shape
    axes = VOLUME if depth > 1 else IMAGE
    graph.layer = DATA
    graph.write(net.images, _cropped_and_normalised(transform, axes, graph), axes)
    for primitive in graph.primitives:
        graph.layer = primitive.y.name
        translate(primitive, graph)
    graph.layer = OUTPUT
    answers = [graph.node("Softmax", graph.read(head.logits)) for head in net.heads]
    if len(answers) > 1:
        graph.node("Mean", *answers)
    graph.nodes[-1].output[0] = OUTPUT

    shape = along(axes, (channels, depth, height, width))
    ends = [_batch(INPUT, shape)], [_batch(OUTPUT, (len(classes),))]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "classifier", *ends, [*graph.constants.values()]),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cudacnn",
    )
    onnx.helper.set_model_props(model, _metadata(transform, shape, classes))
    return model.SerializeToString()


def _cropped_and_normalised(transform: InputTransform, axes: Shape, graph: OnnxGraph) -> str:
    x, spatial = INPUT, slice(1 - len(axes), None)
    if transform.crop.any():
        starts = transform.crop[spatial] // 2
        x = graph.node(
            "Slice", x, starts, starts + transform.grid[spatial], range(2, 1 + len(axes))
        )
    x = graph.node("Sub", x, per_channel(transform.preprocessing.mean, axes))
    return graph.node("Div", x, per_channel(transform.preprocessing.std, axes))


def _batch(name: str, shape: Shape) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def _conversion(preprocessing: Preprocessing, dtype: str) -> tuple[float, float] | None:
    """The gain and offset that `predict` applies to such pixels, or None if it refuses them."""
    peak = max(preprocessing.value_range or [0])
    typical = np.full((1, 1), peak if dtype == preprocessing.dtype else 0, dtype)
    try:
        white = white_for(preprocessing, typical)
    except InputError:
        return None
    if white is None:
        return 1 / preprocessing.full_scale, 0
    black = (preprocessing.black or 0) / preprocessing.full_scale
    return (1 - black) / white, black


def _metadata(transform: InputTransform, shape: Shape, classes: Sequence[str]) -> dict[str, str]:
    numbers = transform.preprocessing
    return {
        "classes": json.dumps(classes),
        "input_shape": json.dumps(shape),
        "channels": {1: "grey", 3: "RGB"}.get(shape[0], "as in the training data"),
        "full_scale": json.dumps(numbers.full_scale),
        "dtype": numbers.dtype,
        "conversions": json.dumps({kind: _conversion(numbers, kind) for kind in PIXEL_TYPES}),
        "range": "pixels * gain + offset, from `conversions`; normalisation is inside",
        "fit": numbers.fit,
        "resize": FITS[numbers.fit],
        "interpolation": "OpenCV's INTER_AREA if that leaves fewer pixels, else INTER_LINEAR",
    }
