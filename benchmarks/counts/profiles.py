"""A step's launches as plain data. With times, it is a profile: NETWORK-TIER.json.gz."""

import gzip
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import asdict, fields

from benchmarks.counts.convolutions import convolutions_of
from cudacnn.kernels.cuda.launch import Defines, GpuTarget, Launch
from cudacnn.kernels.cuda.runtime import survey
from cudacnn.kernels.cuda.runtime.tasks import Task
from cudacnn.kernels.ops import ConvWeightGradient, Op


class Record(Struct, frozen=True):
    """One launch, or one call of a library."""

    kernel: str
    name: str  # of the tensor that it writes
    op: str
    conv: str  # a Convolution as text; empty for other operations and fully connected layers
    flops: int
    bytes: int
    grid: Sequence[int] = (1,)
    block: Sequence[int] = ()
    shared: int = 0
    defines: Defines = field(default_factory=dict)  # with the launch's choices
    us: float = 0.0  # between two events, on an otherwise idle GPU


class Profile(Struct, frozen=True):
    network: str
    tier: str
    launches: list[Record]
    longest_chain: int
    ms: float = 0.0  # of a whole step, replayed as a graph

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps(self, default=asdict)
        (folder / f"{self.network}-{self.tier}.json.gz").write_bytes(gzip.compress(text.encode()))


def describe(network: str, tasks: Sequence[Task], target: GpuTarget) -> Profile:
    """A record for each call of the tasks, without times."""
    convolutions = convolutions_of([op for task in tasks for op in _with_wgrad(task.op)])
    records = []
    for task, call in ((each, call) for each in tasks for call in each.calls):
        names = survey.kernel_name(call), task.writes[0].name, type(task.op).__name__
        counts = survey.flops(call), survey.bytes_moved(task, call, target)
        setup = ()
        if isinstance(call, Launch):
            setup = call.grid, call.block, call.shared_bytes, call.settings
        op = _with_wgrad(task.op)[-1 if names[0].startswith("wgrad") else 0]
        records.append(Record(*names, str(convolutions.get(op, "")), *counts, *setup))
    return Profile(network, target.tier, records, longest_chain(tasks))


def _with_wgrad(op: Op) -> list[Op]:
    """The operation, and then any wgrad that is fused into it."""
    return [op, *(part for part in op.unfused()[1:] if isinstance(part, ConvWeightGradient))]


def load_profiles(folder: Path) -> list[Profile]:
    """Skips files that hold no launches. Unless a file says, only one wgrad is in the chain."""
    profiles = []
    for path in sorted(folder.glob("*.json.gz")):
        saved = json.loads(gzip.decompress(path.read_bytes()))
        if records := [Record(**launch) for launch in saved.get("launches", ())]:
            chain = 1 + sum(record.op != "ConvWeightGradient" for record in records)
            saved = {"longest_chain": chain, **saved, "launches": records}
            profiles.append(Profile(**{each.name: saved[each.name] for each in fields(Profile)}))
    return profiles


def longest_chain(tasks: Sequence[Task]) -> int:
    """The most launches that must run one after another."""
    written, used, longest = Counter[object](), Counter[object](), 0  # chains' ends, by tensor
    for task in tasks:
        before = [written[tensor] for tensor in task.reads] + [used[t] for t in task.writes]
        end = max(before, default=0) + len(task.calls)
        for tensor in task.tensors:
            used[tensor] = max(used[tensor], end)
        for tensor in task.writes:
            written[tensor] = end
        longest = max(longest, end)
    return longest
