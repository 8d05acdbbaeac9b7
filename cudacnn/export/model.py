"""A whole ONNX model: the crop, the normalisation, the network, and how to prepare its input."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from msgspec import Struct, field

from cudacnn.data import Preprocessing
from cudacnn.data.preprocessing.levels import white_for
from cudacnn.errors import InputError
from cudacnn.export import (  # noqa: F401 (they register the rules)
    attention,
    movement,
    normalization,
    outputs,
    pointwise,
    sliding,
)
from cudacnn.export.graph import IMAGE, VOLUME, OnnxGraph, WeightType, along, per_channel, translate
from cudacnn.export.outputs import INPUT
from cudacnn.layers import DATA, Network
from cudacnn.layers.graph import Graph
from cudacnn.layers.parameters import Shape, Weights
from cudacnn.pipeline.transforms import InputTransform
from cudacnn.runs.calibration import Calibration

OPSET, IR_VERSION = 17, 8  # old enough for most runtimes
FLOAT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL
PIXEL_TYPES = ("uint8", "uint16", "float32")
BY_PEAK = ". Divide a uint16 image by the first of 255, 4095 and 65535 that covers its values"
FITS = {
    "crop": "cut the largest centred part that has the input's proportions, then resize it",
    "pad": "resize the whole image to fit inside the input, and centre it on zeros",
    "stretch": "resize the whole image to the input's height and width",
}


class Answering(Struct, frozen=True):
    """How a file turns its network's outputs into answers."""

    classes: Sequence[str]
    thresholds: np.ndarray  # for each class, or NaN where it has none
    calibration: Calibration = field(default_factory=Calibration)
    multilabel: bool = False
    head_input: str | None = None  # the layer whose output is measured, if it flags unknown images
    metadata: Mapping[str, str] = field(default_factory=dict)


def to_onnx(
    network: Network,
    arrays: Mapping[str, np.ndarray],
    transform: InputTransform,
    answering: Answering,
    weight_type: WeightType = "fp32",
) -> bytes:
    net = network.lower(1, Weights())
    net.weights.fill(net.parameters, arrays)
    graph = OnnxGraph(net, weight_type)
    depth, height, width, channels = transform.preprocessing.shape
    axes = VOLUME if depth > 1 else IMAGE
    graph.layer = DATA
    graph.write(net.images, _cropped_and_normalised(transform, axes, graph), axes)
    for primitive in graph.primitives:
        if not graph.has(primitive.y):  # else it was folded into a convolution
            graph.layer = primitive.y.name
            translate(primitive, graph)

    shape = along(axes, (channels, depth, height, width))
    ends = [_batch(INPUT, shape)], _outputs(net, answering, transform.preprocessing, graph)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "classifier", *ends, [*graph.constants.values()]),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cudacnn",
    )
    onnx.helper.set_model_props(model, _metadata(transform.preprocessing, shape, answering))
    return model.SerializeToString()


def _outputs(
    net: Graph, answering: Answering, stored: Preprocessing, graph: OnnxGraph
) -> list[onnx.ValueInfoProto]:
    described = []

    def output(name: str, result: str, shape: Shape, kind: int = FLOAT) -> str:
        """Names the result of the node that was added last."""
        assert graph.nodes[-1].output == [result]
        graph.nodes[-1].output[0] = name
        described.append(_batch(name, shape, kind))
        return name

    def flattened(name: str, column: str, kind: int) -> None:
        """OpenCV 4 computes wrongly with tensors of one axis, so the second is dropped last."""
        output(name, graph.node("Reshape", column, [-1]), (), kind)

    graph.layer, each_class, thresholds = "answers", (len(answering.classes),), answering.thresholds
    logits = [head.logits for head in net.heads]
    result = outputs.probabilities(logits, answering.calibration, answering.multilabel, graph)
    result = output("probabilities", result, each_class)
    if answering.multilabel:
        output("labels", graph.node("GreaterOrEqual", result, thresholds), each_class, BOOL)
    elif not np.isnan(thresholds).all():
        flattened("label", outputs.label(result, thresholds, graph), onnx.TensorProto.INT64)
    if answering.head_input:
        features = net.outputs[answering.head_input]
        novelty = outputs.novelty(features, answering.calibration.gaussians, stored, graph)
        flattened("novelty", novelty, FLOAT)
        flattened("unknown", graph.node("Greater", novelty, 1.0), BOOL)
    return described


def _cropped_and_normalised(transform: InputTransform, axes: Shape, graph: OnnxGraph) -> str:
    x, spatial = INPUT, slice(1 - len(axes), None)
    if transform.crop.any():
        starts = transform.crop[spatial] // 2
        x = graph.node(
            "Slice", x, starts, starts + transform.grid[spatial], range(2, 1 + len(axes))
        )
    x = graph.node("Sub", x, per_channel(transform.preprocessing.mean, axes))
    return graph.node("Div", x, per_channel(transform.preprocessing.std, axes))


def _batch(name: str, shape: Shape, kind: int = FLOAT) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])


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


def _metadata(numbers: Preprocessing, shape: Shape, answering: Answering) -> dict[str, str]:
    thresholds = [None if np.isnan(each) else each for each in answering.thresholds.tolist()]
    return {
        **answering.metadata,
        "classes": json.dumps(answering.classes),
        "thresholds": json.dumps(thresholds),
        "preprocessing": numbers.to_json(),
        "input_shape": json.dumps(shape),
        "channels": {1: "grey", 3: "RGB"}.get(shape[0], "as in the training data"),
        "full_scale": json.dumps(numbers.full_scale),
        "dtype": numbers.dtype,
        "conversions": json.dumps({kind: _conversion(numbers, kind) for kind in PIXEL_TYPES}),
        "range": "pixels * gain + offset, from `conversions`; normalisation is inside"
        + (BY_PEAK if numbers.white_by_peak else ""),
        "fit": numbers.fit,
        "resize": FITS[numbers.fit],
        "interpolation": "OpenCV's INTER_AREA if that leaves fewer pixels, else INTER_LINEAR",
    }
