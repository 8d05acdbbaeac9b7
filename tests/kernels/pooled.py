"""A 1 x 1 convolution with a 3 x 3 max pooling after it, and their gradients, unfused."""

from msgspec.structs import replace

from cudacnn.kernels import ops
from tests.kernels import pointwise
from tests.kernels.convolutions import Layer
from tests.kernels.pointwise import POOL_3X3, RELU


def conv_and_pool(size=(9, 12), inputs=32, outputs=128, padding=0, function=RELU, bias=True):
    """Windows may hang over the far edges. Without a function after it, x has a ReLU instead."""
    layer = Layer(3, size, inputs, outputs, 1)
    pooling = ops.Pooling("max", replace(POOL_3X3, padding=(0, padding, padding)))
    pooled = layer.batch, 1, *((length + padding) // 2 for length in size), outputs
    pool, unpool = pointwise.layer(layer.y.shape, pooled, pooling, function)
    conv = layer.forward(bias=bias)
    before = ops.ActivationBackward.of(ops.IDENTITY if function == RELU else RELU, None, layer.x)
    gradients = layer.input_gradient(activation=before), layer.weight_gradient(bias=bias)
    return [conv, replace(pool, x=conv.y), unpool, *(replace(g, dy=unpool.dx) for g in gradients)]
