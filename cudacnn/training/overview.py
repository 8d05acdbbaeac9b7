"""The lines that a run prints before its first epoch."""

import json
from collections.abc import Iterator
from pathlib import Path

from cudacnn.data.summary import MAX_SKIPPED_LINES, SKIPPED_FILE
from cudacnn.layers import Network
from cudacnn.system.console import COLUMNS, counted
from cudacnn.system.distributed import stop_advice
from cudacnn.system.shell import command_line
from cudacnn.training.preparation import Run
from cudacnn.training.probing import Probe
from cudacnn.training.step.lr_schedule import LrSchedule
from cudacnn.training.weights.pretrained import Pretrained

MAX_NAMED_CLASSES = 20


def describe_data(run: Run) -> Iterator[str]:
    dataset = run.dataset
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    yield f"data: {counts} images in {len(dataset.classes)} classes"
    if (run.config.data.fold or 1) == 1 or not run.cross_validation:  # once is enough
        for line in dataset.summary:
            yield line.replace("; ", ";\n  ") if len(line) > COLUMNS else line
        yield from dataset.findings
    if run.pretrained:
        yield from _lost_classes(run, run.pretrained)


def describe_training(
    run: Run, network: Network, lr_schedule: LrSchedule, probe: Probe | None, folder: Path
) -> Iterator[str]:
    if len(run.dataset.skipped) > MAX_SKIPPED_LINES:
        yield f"{folder / SKIPPED_FILE} lists every skipped file"
    plan = f", {counted(lr_schedule.epochs, 'epoch')} of {counted(lr_schedule.steps, 'step')}"
    size = f"{network.parameter_count:,} parameters"
    yield f"run: {folder}, {size}{'' if probe and probe.row else plan}"
    if run.pretrained:
        given = set(run.pretrained.supplied(network, run.dataset.classes))
        fresh = dict.fromkeys(p.layer for p in network.parameters.values() if p.name not in given)
        yield f"weights: {run.pretrained.source}; new layers: {', '.join(fresh) or 'none'}"
    if probe:
        yield from probe.verdict
    elif lr_schedule.options.freeze == "auto" and (frozen := lr_schedule.frozen_parts):
        trained = "only the head" if "late" in frozen else "the last stage and the head"
        yield f"training {trained}; train.freeze=none trains the whole network"
    if run.world.size > 1 and (advice := stop_advice()):
        yield advice
    yield from (f"applying the change {change}" for change in run.changes)
    if not run.checkpoint:
        return
    if (progress := run.checkpoint.record.progress).epoch < lr_schedule.epochs:
        rate = lr_schedule.rate(progress.epoch * lr_schedule.steps + progress.step)
        yield f"resuming {progress.position}, where this schedule's rate is {rate:.2e}"
    else:
        yield "this run has finished; a larger train.epochs extends it"


def _lost_classes(run: Run, pretrained: Pretrained) -> Iterator[str]:
    """Names the classes that the starting weights know and the data lacks."""
    kept = set(run.dataset.classes)
    if not (lost := [name for name in pretrained.classes or () if name not in kept]):
        return
    names = ", ".join(f"`{name}`" for name in lost[:MAX_NAMED_CLASSES])
    if len(lost) > MAX_NAMED_CLASSES:
        names += f" and {len(lost) - MAX_NAMED_CLASSES:,} more"
    earlier = pretrained.provenance and pretrained.provenance.options.path
    paths = [
        each
        for path in (earlier or "OLD", run.config.data.path or "NEW")
        for each in ([path] if isinstance(path, str) else path)
    ]
    both = command_line(f"data.path={json.dumps(paths, ensure_ascii=False)}")
    yield (
        f"this data has no images of {names}, so the new model will lose what {pretrained.source} "
        f"knows of them. To keep them, train on the old and the new images together: {both}"
    )
