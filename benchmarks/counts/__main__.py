"""Counts what a training step would cost on a GPU, without one, and estimates its time.

    python -m benchmarks.counts speedrun resnet18 --card t4 --summary
    python -m benchmarks.counts speedrun train.hopper=true --sass --launches
    python -m benchmarks.counts depthwise7 "64x28x96:type: Conv, kernel: 5, groups: 96" --sass
    python -m benchmarks.counts configs/mnist.yaml cifar10-fast --compile --host

A subject is a workload of benchmarks/workloads.py, any other recipe or config, or a layer's three
passes: depthwise7, grouped32, dense3, or BATCHxSIDExCHANNELS:OPTIONS.

Nothing here is a timing. The estimates' constants were fitted to one card, which constants.json
names; for other cards they are only scaled by the data sheets' peaks.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import asdict

from benchmarks.counts.cards import CARDS, idle_backend
from benchmarks.counts.compiled import inspect
from benchmarks.counts.cubins import Cubin
from benchmarks.counts.floors import SCHEDULERS, Floors, cycles_per_us, floors_of
from benchmarks.counts.host import host_seconds
from benchmarks.counts.model import Constants, Launches, step_ms
from benchmarks.counts.profiles import Record, describe
from benchmarks.counts.subjects import find_subject
from benchmarks.counts.work import work_of
from cudacnn.kernels.cuda.launch import Call, Launch
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.device import Card
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.system.console import quantity, table
from cudacnn.training.step.engine import Engine


class Row(Struct):
    """One launch, or the sum of several. Times are in microseconds."""

    kernel: str
    writes: str
    bytes_moved: int
    flops: int
    floors: dict[str, float]
    floor: float
    estimate: float
    notes: dict[str, int | str] = field(default_factory=dict)

    @classmethod
    def total(cls, kernel: str, rows: Sequence["Row"]) -> "Row":
        floors = {key: sum(row.floors[key] for row in rows) for key in Floors._fields}
        moved, flops = sum(row.bytes_moved for row in rows), sum(row.flops for row in rows)
        times = sum(row.floor for row in rows), sum(row.estimate for row in rows)
        return cls(kernel, f"x {len(rows)}", moved, flops, floors, *times)


class Counts(Struct):
    subject: str
    target: str
    launches: list[Row]
    longest_chain: int
    estimate_ms: float
    memory: int  # bytes on the device, without the stored images
    variants: int  # of the whole run: every phase, and validation
    compile_seconds: float | None = None
    host_seconds: tuple[float, float] | None = None


def row_of(record: Record, call: Call, estimate: float, card: Card, sass: bool) -> Row:
    work, defines, notes = work_of(record), record.defines, dict[str, int | str]()
    floors = floors_of(work, card)._asdict()
    if work.accumulators:
        notes["tile"] = "{TILE_M}x{TILE_N}x{TILE_K}".format(**defines)
        notes |= {"stages": defines.get("STAGES", ""), "split-K": math.prod(record.grid[1:])}
    if sass and isinstance(call, Launch):
        cycles, of_the_code = inspect(call, work, card.capability)
        floors["issue"] = floors["issue"] or cycles / SCHEDULERS / cycles_per_us(work, card)
        notes |= of_the_code
    kernel = record.kernel + " (dgrad)" * bool(defines.get("DGRAD"))
    times = floors, max(floors.values()), estimate
    return Row(kernel, record.name, record.bytes, record.flops, *times, notes)


def count(name: str, overrides: list[str], arguments: argparse.Namespace) -> Counts:
    card, subject = CARDS[arguments.card], find_subject(name, [*overrides, "report=false"])
    backend = idle_backend(card, subject.config)
    engine = Engine(subject.config, subject.dataset, backend.precision, streams=False)
    target, phase, constants = backend.target, engine.last_phase, Constants.fitted()
    tasks = lower([op for op in (*phase.step, *phase.update) if subject.includes(op)], target)
    run = lower([op for ops in engine.programs for op in ops if subject.includes(op)], target)
    step, calls = describe(name, tasks, target), (call for task in tasks for call in task.calls)
    estimates = Launches(step.launches, card).alone(constants).tolist()
    launches = zip(step.launches, calls, estimates, strict=True)
    variants = {Variant.of(call) for task in run for call in task.calls if isinstance(call, Launch)}
    counts = Counts(
        name,
        f"{card.name}, {target.tier}",
        [row_of(*launch, card, arguments.sass) for launch in launches],
        step.longest_chain,
        step_ms(step, card, constants),
        backend.footprint(engine.programs) - subject.dataset.train.images.nbytes,
        len(variants),
    )
    if arguments.compile:
        counts.compile_seconds = sum(Cubin.of(v, card.capability).cpu_seconds for v in variants)
    if arguments.host:
        counts.host_seconds = host_seconds(subject, card)
    return counts


def as_table(rows: list[Row]) -> str:
    notes = list(dict.fromkeys(key for row in rows for key in row.notes))
    cells = [
        [
            row.kernel,
            row.writes[-32:],
            f"{row.bytes_moved / 1e6:,.1f}",
            f"{row.flops / 1e9:,.1f}",
            *(f"{time:,.1f}" for time in (*row.floors.values(), row.floor, row.estimate)),
            *(row.notes.get(key, "") for key in notes),
        ]
        for row in rows
    ]
    times = [*Floors._fields, "floor, µs", "estimate, µs"]
    return table(["kernel", "", "MB", "GFLOP", *times, *notes], cells, 2)


def as_summary(subjects: list[Counts]) -> str:
    rows = [
        [
            counts.subject,
            counts.target,
            f"{sum(row.bytes_moved for row in counts.launches) / 1e9:.3g}",
            f"{counts.estimate_ms:.3g}",
            f"{counts.memory / 1e9:.3g}",
            len(counts.launches),
            counts.variants,
        ]
        for counts in subjects
    ]
    header = ["GB a step", "estimate, ms", "memory, GB", "launches", "variants"]
    return table(["", "", *header], rows, 2)


def as_text(counts: Counts, each_launch: bool) -> str:
    rows, by_kernel = counts.launches, defaultdict(list)
    for row in rows:
        by_kernel[row.kernel].append(row)
    totals = [Row.total(kernel, own) for kernel, own in by_kernel.items()]
    whole = Row.total("all", rows)
    lines = [f"{counts.subject} on {counts.target}: counts, floors and estimates, not timings"]
    lines += [as_table(rows), ""] if each_launch else []
    lines += [
        as_table([*sorted(totals, key=lambda row: -row.estimate), whole]),
        f"a step: {len(rows)} launches, {counts.longest_chain} in the longest chain, "
        f"{quantity(whole.bytes_moved, 'B')} moved, a floor of {whole.floor / 1e3:.4g} ms, "
        f"an estimate of {counts.estimate_ms:.4g} ms",
        f"a run: {quantity(counts.memory, 'B')} of memory, {counts.variants} kernel variants",
    ]
    if counts.compile_seconds is not None:
        lines[-1] += f", {counts.compile_seconds:.1f} CPU s of cold compilation"
    if counts.host_seconds:
        own, others = (f"{1e6 * seconds:.0f} µs" for seconds in counts.host_seconds)
        lines.append(f"host CPU time a step: {own} in the training thread, {others} in others")
    lines += [
        f"spills: {row.kernel} for {row.writes}, {spilled} bytes"
        for row in rows
        if (spilled := row.notes.get("spill bytes"))
    ]
    return "\n".join(lines) + "\n"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", metavar="SUBJECT | KEY=VALUE", nargs="+")
    parser.add_argument("--card", choices=CARDS, default="h100")
    for flag, meaning in {
        "launches": "show a row for each launch",
        "sass": "compile the step, for issue floors, loop sizes, registers and spills",
        "compile": "add up the CPU seconds that NVRTC takes for a whole run",
        "host": "train on an idle GPU, for the host's CPU time a step",
        "summary": "print one table, with a row for each subject",
        "json": "print a line of JSON for each subject",
    }.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    arguments = parser.parse_intermixed_args(words)
    overrides = [word for word in arguments.words if "=" in word]
    subjects = (count(word, overrides, arguments) for word in arguments.words if "=" not in word)
    if arguments.summary:
        print(as_summary(list(subjects)))
        return
    for counts in subjects:
        text = (
            json.dumps(counts, default=asdict)
            if arguments.json
            else as_text(counts, arguments.launches)
        )
        print(text, flush=True)


if __name__ == "__main__":
    main()
