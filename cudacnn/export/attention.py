"""The rule for attention, in nodes that every runtime has."""

import math

from cudacnn.export.graph import OnnxGraph, Value, translate
from cudacnn.layers import primitives


@translate.register
def _attention(p: primitives.Attention, graph: OnnxGraph) -> None:
    def transposed(name: str) -> str:
        return graph.node("Transpose", name, perm=(0, 1, 3, 2))

    size = p.y.channels // p.heads
    tokens, queries = (math.prod(x.shape[1:4]) for x in (p.qkv, p.y))
    qkv = graph.reshaped(graph.value(p.qkv), (3 * p.heads, size, tokens))
    q, k, v = (graph.node("Slice", qkv, [i * p.heads], [(i + 1) * p.heads], [1]) for i in range(3))
    if queries < tokens:
        q = graph.node("Slice", q, [0], [queries], [3])
    scores = graph.node("MatMul", transposed(graph.scaled(q, 1 / math.sqrt(size))), k)
    results = graph.node("MatMul", graph.node("Softmax", scores, axis=3), transposed(v))
    graph.bind(p.y, Value(transposed(results), (p.heads, size, queries)))
