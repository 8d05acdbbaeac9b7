"""Builds a CUDA graph with programmatic edges and node priorities, which CuPy's capture cannot.

It calls the driver through ctypes, by symbols whose signatures are the same in CUDA 12 and 13.
Those of cuda-bindings are not.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

from cudacnn.kernels.cuda.runtime import libcuda
from cudacnn.kernels.cuda.runtime.schedule import Node

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
PRIORITY = 8  # CU_KERNEL_NODE_ATTRIBUTE_PRIORITY
USE_NODE_PRIORITY = 8  # CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
# CUgraphEdgeData: from_port, to_port and type, and five reserved bytes.
ORDINARY, PROGRAMMATIC = bytes(8), bytes([1, 0, 1]) + bytes(5)


class Graph:
    """Captures the kernels that `queue` launches on one stream, and reorders them as `nodes` say.

    A kernel may start early only if its entry in `waits_first` is true. So none finishes before
    its predecessors have, and a kernel's wait covers all of its ancestors.
    """

    def __init__(
        self,
        stream: int,
        queue: Callable[[], None],
        nodes: Sequence[Node],
        waits_first: Sequence[bool],
    ) -> None:
        self._stream, self._executable, graph = c_void_p(stream), c_void_p(), c_void_p()
        weakref.finalize(self, _destroy, self._executable, graph).atexit = False
        _call("cuStreamBeginCapture_v2", self._stream, RELAXED)
        try:
            queue()
        finally:
            status = libcuda.library().cuStreamEndCapture(self._stream, byref(graph))
        _check(status)

        handles = _unchain(graph, len(nodes))
        edges = [(need, index) for index, node in enumerate(nodes) for need in node.needs]
        tails, heads = ((c_void_p * len(edges))(*(handles[e[i]] for e in edges)) for i in (0, 1))
        data = b"".join(PROGRAMMATIC if waits_first[head] else ORDINARY for _, head in edges)
        _call("cuGraphAddDependencies_v2", graph, tails, heads, data, c_size_t(len(edges)))
        for handle, node in zip(handles, nodes, strict=True):
            if node.priority:
                value = (ctypes.c_int * 16)(node.priority)  # a union of 64 bytes
                _call("cuGraphKernelNodeSetAttribute", c_void_p(handle), PRIORITY, value)
        flags = c_uint64(USE_NODE_PRIORITY)
        _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, flags)

    def launch(self) -> None:
        _call("cuGraphLaunch", self._executable, self._stream)


def _unchain(graph: c_void_p, length: int) -> list[int]:
    """Removes the edges of a chain of two or more nodes, and returns the nodes in their order."""
    count = c_size_t(length - 1)
    tails, heads = (c_void_p * count.value)(), (c_void_p * count.value)()
    _call("cuGraphGetEdges", graph, tails, heads, byref(count))
    _call("cuGraphRemoveDependencies", graph, tails, heads, count)
    successors, handles = dict(zip(tails, heads, strict=True)), list(set(tails) - set(heads))
    while handles[-1] in successors:
        handles.append(successors[handles[-1]])
    return handles


def _destroy(executable: c_void_p, graph: c_void_p) -> None:
    """The driver lets a launch that is in flight finish first."""
    if executable:
        libcuda.library().cuGraphExecDestroy(executable)
    if graph:
        libcuda.library().cuGraphDestroy(graph)


def _call(function: str, *arguments: object) -> None:
    _check(getattr(libcuda.library(), function)(*arguments))


def _check(status: int) -> None:
    """Raises what CuPy would, for driver.py to translate."""
    if status:
        raise RuntimeError(libcuda.error_name(status))
