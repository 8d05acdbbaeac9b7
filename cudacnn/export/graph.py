"""The ONNX graph under construction, and the dispatch from a primitive to its nodes."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import onnx
from msgspec import Struct
from numpy.typing import ArrayLike

from cudacnn.errors import InputError
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.geometry import channels_first
from cudacnn.layers.graph import Graph
from cudacnn.layers.parameters import Shape
from cudacnn.layers.plan.lowering import PlanError, operations
from cudacnn.layers.primitives import Convolve, Primitive

MOST_BYTES = 2**31 - 2**24  # of weights: protobuf's limit, less room for the nodes

WeightType = Literal["fp32", "fp16", "int8"]
INT8_PEAK = 127
# The smallest layers save little and cause most of int8's error, so this share stays in fp16.
FP16_SHARE = 0.05

# Which of a sample's channels, depth, height and width a value has as axes, after the batch.
VECTOR: Shape = (0,)
IMAGE: Shape = (0, 2, 3)
VOLUME: Shape = (0, 1, 2, 3)


def axes_for(*shapes: Shape) -> Shape:
    """The fewest axes that can hold samples of all these C x D x H x W shapes."""
    if any(shape[1] > 1 for shape in shapes):
        return VOLUME
    return IMAGE if any(shape[2:] != (1, 1) for shape in shapes) else VECTOR


def along(axes: Shape, values: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)


class Value(Struct, frozen=True):
    """A batch in the graph. It is reshaped only when a reader needs other axes than it has."""

    name: str
    shape: Shape  # of one sample


class OnnxGraph:
    """Collects the nodes and constants of a network.

    `primitives` are the part of it that depends on the images. The rest, such as mixed or tied
    weights, has already been run, and `array` returns its results.
    """

    def __init__(self, net: Graph, weight_type: WeightType) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[object, onnx.TensorProto] = {}
        self.layer, self.images, self._weight_type = "", net.images, weight_type
        self._values: dict[Tensor, Value] = {}
        self._reshaped: dict[tuple[str, Shape], str] = {}
        self._backend, self._bytes = CpuBackend(), 0
        self.primitives = [each for each in net.primitives if each.y in net.features]
        self._readers: dict[Tensor, list[Primitive]] = defaultdict(list)
        for primitive in self.primitives:
            for tensor in primitive.inputs:
                self._readers[tensor].append(primitive)
        fixed = [each for each in net.primitives if each.y not in net.features]
        for primitive in fixed:
            primitive.y.persistent = True
        self._backend.load([operations(net, only=fixed)])[0]()

    def array(self, tensor: Tensor) -> np.ndarray:
        return self._backend.read(tensor)()

    def node(self, kind: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Adds a node, and names its output. Inputs that are numbers become float32 or int64."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{self.layer}/{kind}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def weights(self, array: np.ndarray) -> str:
        """Stores weights, given with the outputs first. Smaller types get a scale for each output.

        Runtimes fold the Cast and the Mul as they load the file, and then compute in float32.
        """
        if self._weight_type == "fp32":
            return self._constant(array)
        is_int8 = self._weight_type == "int8" and array.size >= self._least_int8_size
        peaks = np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True)
        scales = np.where(peaks > 0, peaks, 1) / INT8_PEAK
        small = np.int8((array / scales).round()) if is_int8 else np.float16(array / scales)
        cast = self.node("Cast", self._initializer(np.asarray(small)), to=onnx.TensorProto.FLOAT)
        return self.node("Mul", cast, scales)

    @functools.cached_property
    def _least_int8_size(self) -> int:
        weights = {each.weights for each in self.primitives if isinstance(each, Convolve)}
        sizes = np.sort([each.size for each in weights])
        return int(sizes[sizes.cumsum() > FP16_SHARE * sizes.sum()][0])

    def only_reader(self, x: Tensor) -> Primitive | None:
        return self._readers[x][0] if len(self._readers[x]) == 1 else None

    def has(self, y: Tensor) -> bool:
        return y in self._values

    def value(self, x: Tensor) -> Value:
        return self._values[x]

    def read(self, x: Tensor, axes: Shape = ()) -> str:
        """The name of x with those axes. If no image affects it, it is a constant batch of one."""
        shape = channels_first(x)
        wanted = along(axes or axes_for(shape), shape)
        if x in self._values:
            return self.reshaped(self._values[x], wanted)
        return self._constant(np.moveaxis(self.array(x), -1, 1).reshape(1, *wanted))

    def write(self, y: Tensor, name: str, axes: Shape = ()) -> None:
        shape = channels_first(y)
        self.bind(y, Value(name, along(axes or axes_for(shape), shape)))

    def bind(self, y: Tensor, value: Value) -> None:
        self._values[y] = value

    def reshaped(self, value: Value, shape: Shape) -> str:
        if shape == value.shape:
            return value.name
        if (value.name, shape) not in self._reshaped:
            self._reshaped[value.name, shape] = (
                self.node("Flatten", value.name)
                if len(shape) == 1
                else self.node("Reshape", value.name, [0, *shape])
            )
        return self._reshaped[value.name, shape]

    def scaled(self, name: str, factor: float) -> str:
        return name if factor == 1 else self.node("Mul", name, float(factor))

    def padded(self, name: str, before: Shape, after: Shape, fill: float = 0.0) -> str:
        """Pads a value, by a margin before and after each of a sample's axes."""
        if not any(before + after):
            return name
        return self.node("Pad", name, [0, *before, 0, *after], fill)

    def _constant(self, numbers: ArrayLike) -> str:
        array = np.asarray(numbers)
        return self._initializer(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))

    def _initializer(self, array: np.ndarray) -> str:
        """Stores an array only once, though each step of a recurrent layer asks for its weights."""
        array = np.asarray(array, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.data).digest()
        if key not in self.constants:
            self._bytes += array.nbytes
            if self._bytes > MOST_BYTES:
                raise InputError("this model's weights pass the 2 GB that an ONNX file can hold")
            name = f"{self.layer}/constant_{len(self.constants)}"
            self.constants[key] = onnx.numpy_helper.from_array(array, name)
        return self.constants[key].name


def per_channel(values: Sequence[float] | np.ndarray, axes: Shape) -> np.ndarray:
    return np.reshape(values, (-1, *[1] * (len(axes) - 1)))


@functools.singledispatch
def translate(p: Primitive, graph: OnnxGraph) -> None:
    """Adds the nodes of one primitive. A network that is lowered for inference has no dropout."""
    raise PlanError(p, "has no rule in cudacnn/export")
