"""The functions of the CUDA driver API that edit a captured graph, under their C names."""

import ctypes
from ctypes import c_int
from dataclasses import dataclass

import numpy as np

from tests.emulator.rules import array_at
from tests.emulator.standin import gpu as status
from tests.emulator.standin.gpu import check, store
from tests.emulator.streams import Graph

RELAXED, PRIORITY, USE_NODE_PRIORITY = 2, 8, 8
ORDINARY, PROGRAMMATIC = 0, 0x010001  # CUgraphEdgeData, as a little-endian integer
HOPPER_PRIORITIES = range(-5, 1)


@dataclass
class Edited:
    """A graph of kernels. `nodes` is keyed by handles, and `edges` by pairs of them."""

    graph: Graph
    nodes: dict
    edges: dict


def _pairs(tails, heads, count):
    return list(zip(*(array_at(a, count, np.uint64).tolist() for a in (tails, heads)), strict=True))


def _valid(condition, reason):
    check(condition, status.INVALID_VALUE, reason)


class GraphFunctions:
    def cuStreamBeginCapture_v2(self, stream, mode: c_int):
        _valid(mode == RELAXED, "a stricter capture would fail other threads' calls")
        check(not self._gpu[stream].graph, status.ILLEGAL_STATE, "it is already capturing")
        Graph(self._gpu[stream], checks_races=False)

    def cuStreamEndCapture(self, stream, out):
        graph = self._gpu[stream].graph
        graph.close()
        handles = {node: self._gpu.new_handle(node) for node in graph.nodes if node.work}
        edges = {(handles[need], handles[n]): ORDINARY for n in handles for need in n.needs}
        self._gpu.create(out, Edited(graph, {h: node for node, h in handles.items()}, edges))

    def cuGraphGetEdges(self, graph, tails, heads, count):
        """CUDA promises no order, so this one is not that of the capture."""
        edges = list(self._gpu[graph].edges)
        _valid(ctypes.c_size_t.from_address(count).value == len(edges), "not the number of edges")
        for index, ends in enumerate(edges[1::2] + edges[::2]):
            store(tails + 8 * index, ends[0])
            store(heads + 8 * index, ends[1])

    def cuGraphRemoveDependencies(self, graph, tails, heads, count):
        for ends in _pairs(tails, heads, count):
            _valid(self._gpu[graph].edges.pop(ends, None) == ORDINARY, "no such edge")

    def cuGraphAddDependencies_v2(self, graph, tails, heads, data, count):
        edited, kinds = self._gpu[graph], array_at(data, count, np.uint64).tolist()
        for ends, kind in zip(_pairs(tails, heads, count), kinds, strict=True):
            _valid(all(end in edited.nodes for end in ends), "a node is not in this graph")
            _valid(ends not in edited.edges, "the edge exists")
            _valid(kind in (ORDINARY, PROGRAMMATIC), f"bad edge data {kind:#x}")
            head = edited.nodes[ends[1]]
            _valid(kind == ORDINARY or head.waits_first, f"{head.name} would race: it never waits")
            edited.edges[ends] = kind

    def cuGraphKernelNodeSetAttribute(self, node, attribute: c_int, value):
        priority, *padding = array_at(value, 16, np.int32).tolist()
        _valid(attribute == PRIORITY and not any(padding), "not a priority")
        _valid(priority in HOPPER_PRIORITIES, "no such priority")
        self._gpu[node].priority = priority

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        edited = self._gpu[graph]
        _valid(flags == USE_NODE_PRIORITY, "the priorities would be ignored")
        _valid(all(tail < head for tail, head in edited.edges), "an edge points backwards")
        for node in edited.nodes.values():
            node.needs = []
        for tail, head in edited.edges:
            edited.nodes[head].needs.append(edited.nodes[tail])
        edited.graph.sort()
        self._gpu.last_executable = edited
        self._gpu.create(out, edited.graph)

    def cuGraphLaunch(self, executable, stream):
        graph = self._gpu[executable]
        self._gpu.note_launch(graph.names)
        self._gpu[stream].add("graph", graph.run)

    def cuGraphExecDestroy(self, executable):
        self._gpu.destroy(executable)

    def cuGraphDestroy(self, graph):
        self._gpu.destroy(graph)
