"""Counts what a training step would cost on a GPU, without one. Nothing here is a GPU timing.

    python -m benchmarks.counts speedrun resnet18 --card t4
    python -m benchmarks.counts speedrun train.hopper=true --sass --launches
    python -m benchmarks.counts depthwise7 "64x28x96:type: Conv, kernel: 5, groups: 96" --sass
    python -m benchmarks.counts configs/mnist.yaml cifar10-fast --compile --host

A subject is a workload of benchmarks/workloads.py, any other recipe or config, or a layer's three
passes: depthwise7, grouped32, dense3, or BATCHxSIDExCHANNELS:OPTIONS.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, dataclass

from benchmarks.counts.cards import CARDS, idle_backend
from benchmarks.counts.cubins import Cubin
from benchmarks.counts.floors import Row, count_launch, longest_chain
from benchmarks.counts.host import host_seconds
from benchmarks.counts.subjects import find_subject
from cudacnn.kernels.cuda.launch import Launch
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.system.console import quantity, table
from cudacnn.training.step.engine import Engine


@dataclass
class Counts:
    subject: str
    target: str
    launches: list[Row]
    longest_chain: int
    memory: int  # bytes on the device, without the stored images
    variants: int  # of the whole run: every phase, and validation
    compile_seconds: float | None = None
    host_seconds: tuple[float, float] | None = None


def count(name: str, overrides: list[str], arguments: argparse.Namespace) -> Counts:
    card, subject = CARDS[arguments.card], find_subject(name, [*overrides, "report=false"])
    backend = idle_backend(card, subject.config)
    engine = Engine(subject.config, subject.dataset, backend.precision, streams=False)
    target, phase = backend.target, engine.last_phase
    step = lower([op for op in (*phase.step, *phase.update) if subject.includes(op)], target)
    run = lower([op for ops in engine.programs for op in ops if subject.includes(op)], target)
    rows = [
        count_launch(task, call, card, target, arguments.sass)
        for task in step
        for call in task.calls
        if isinstance(call, Launch)
    ]
    variants = {Variant.of(call) for task in run for call in task.calls if isinstance(call, Launch)}
    memory = backend.footprint(engine.programs) - subject.dataset.train.images.nbytes
    where = f"{card.name}, {target.tier}"
    counts = Counts(name, where, rows, longest_chain(step), memory, len(variants))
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
            *(f"{1e6 * seconds:,.1f}" for seconds in (*row.seconds.values(), row.floor)),
            *(row.notes.get(key, "") for key in notes),
        ]
        for row in rows
    ]
    return table(["kernel", "", "MB", "GFLOP", *rows[0].seconds, "floor, µs", *notes], cells, 2)


def as_text(counts: Counts, each_launch: bool) -> str:
    rows, by_kernel = counts.launches, defaultdict(list)
    for row in rows:
        by_kernel[row.kernel].append(row)
    totals = [Row.total(kernel, own) for kernel, own in by_kernel.items()]
    whole = Row.total("all", rows)
    lines = [f"{counts.subject} on {counts.target}: counts and floors, not timings"]
    lines += [as_table(rows), ""] if each_launch else []
    lines += [
        as_table([*sorted(totals, key=lambda row: -row.floor), whole]),
        f"a step: {len(rows)} launches, {counts.longest_chain} in the longest chain, "
        f"{quantity(whole.bytes_moved, 'B')} moved, a floor of {1e3 * whole.floor:.4g} ms",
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
        "json": "print a line of JSON for each subject",
    }.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    arguments = parser.parse_intermixed_args(words)
    overrides = [word for word in arguments.words if "=" in word]
    for name in (word for word in arguments.words if "=" not in word):
        counts = count(name, overrides, arguments)
        text = json.dumps(asdict(counts)) if arguments.json else as_text(counts, arguments.launches)
        print(text, flush=True)


if __name__ == "__main__":
    main()
