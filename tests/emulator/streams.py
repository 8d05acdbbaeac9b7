"""Streams, events and graphs. Work runs as late as the waits allow, and races are errors."""

import functools
import itertools
import operator
import threading
from dataclasses import dataclass, field

LOCK = threading.RLock()


class KernelError(RuntimeError):
    """A kernel faulted, raced or deadlocked, or a call broke a rule of CUDA."""


def require(condition, problem):
    if not condition:
        raise KernelError(problem)


@dataclass(eq=False)
class Node:
    """An event is a node with no work. `work` returns the spans that it read and wrote."""

    name: str
    work: object
    needs: list
    graph: "Graph | None"
    number: int = field(default_factory=itertools.count().__next__)
    done: bool = False
    waits_first: bool = False  # it is a kernel that may be launched early
    priority: int = 0


class Stream:
    def __init__(self):
        self.tail, self.graph = None, None

    def add(self, name, work=None, after=None):
        if after and after.graph and not self.graph:
            after.graph.join(self)
        require(not after or after.graph is self.graph, "a wait crosses the edge of a capture")
        self.tail = Node(name, work, [node for node in (self.tail, after) if node], self.graph)
        if self.graph:
            self.graph.nodes.append(self.tail)
        return self.tail


def finish(node):
    """Runs all that `node` waits for, and nothing else."""
    require(not node.graph, "the host waits for an event inside a capture")
    with LOCK:
        stack = [node]
        while stack:
            if waiting := [need for need in stack[-1].needs if not need.done]:
                stack += sorted(waiting, key=lambda need: need.number)
            elif not (ready := stack.pop()).done:
                work, ready.work, ready.needs, ready.done = ready.work, None, [], True
                if work:
                    work()


class Graph:
    def __init__(self, origin, checks_races=True):
        self.nodes, self.origin, self.earlier_tails, self.open = [], origin, {}, True
        self.checked = not checks_races
        self.join(origin)

    def join(self, stream):
        require(self.open, "a wait for an event of a capture that is over")
        self.earlier_tails[stream] = stream.tail
        stream.tail, stream.graph = None, self

    def close(self):
        last, self.open = self.origin.add("end"), False
        for stream, tail in self.earlier_tails.items():
            stream.tail, stream.graph = tail, None
        self.sort()
        joined = all(self.precedes(node, last) for node in self.order)
        require(joined, "a capture ends with unjoined work")

    def sort(self):
        """Call it again after changing a node's needs."""
        self.ancestors = {}  # for each node, a bit set of itself and all that it waits for
        for index, node in enumerate(self.nodes):
            inherited = map(self.ancestors.get, node.needs)
            self.ancestors[node] = functools.reduce(operator.or_, inherited, 1 << index)
        working = [node for node in self.nodes if node.work]
        self.names = {node.name for node in working}
        # To expose missing waits, run the nodes as nearly in reverse order as the graph allows.
        self.order = {}
        stack = working.copy()
        while stack:
            if waiting := [need for need in stack[-1].needs if need not in self.order]:
                stack += sorted(waiting, key=lambda need: need.number)
            else:
                self.order[stack.pop()] = None

    def precedes(self, a, b):
        return not self.ancestors[a] & ~self.ancestors[b]

    def run(self):
        touched = {node: node.work() or ((), ()) for node in self.order if node.work}
        if self.checked:
            return
        for a, b in itertools.combinations(touched, 2):
            if not self.precedes(a, b):
                (a_reads, a_writes), (b_reads, b_writes) = touched[a], touched[b]
                clash = _overlap(a_writes, [*b_reads, *b_writes]) or _overlap(a_reads, b_writes)
                require(not clash, f"{a.name} and {b.name} race: no event orders them")
        self.checked = True


def _overlap(these, those):
    return any(
        a.address < b.address + b.size and b.address < a.address + a.size
        for a in these
        for b in those
    )
