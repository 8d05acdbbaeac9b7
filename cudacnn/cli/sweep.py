import argparse
import filecmp
import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cudacnn.cli.arguments import add_config, add_device, add_json
from cudacnn.config import load_config
from cudacnn.errors import Failure, Stopped
from cudacnn.runs import folders
from cudacnn.runs.history import Row
from cudacnn.system.console import progress_bar, say, table
from cudacnn.system.distributed import init_process_group
from cudacnn.system.files import replace_file
from cudacnn.training.diagnosis import Diverged
from cudacnn.training.sweep import (
    SEED,
    check_point,
    folder_name,
    grid,
    keys_without_effect,
    train_point,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--output", metavar="DIR", type=Path, help="by default Result/NAME-sweep")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    axes = grid(arguments.overrides)
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    configs = [
        load_config(arguments.config, [f"{key}={value}" for key, value in point.items()])
        for point in points
    ]
    output = arguments.output or folders.RESULTS / f"{configs[0].name}-sweep"
    varied = [key for key in axes if len(axes[key]) > 1 and key != SEED]
    metric: str = "accuracy" if configs[0].train.metric == "last" else configs[0].train.metric
    world = init_process_group()
    world.require_same(grid=axes, folder=output.resolve())
    is_rank_zero = world.rank == 0
    runs = [
        (config, output / folder_name(point, config))
        for point, config in zip(points, configs, strict=True)
    ]
    with progress_bar(len(runs), "checking every run", hidden=not is_rank_zero) as bar:
        for config, folder in runs:
            check_point(config, folder, arguments.device)
            bar.update()
    results: dict[tuple[str, ...], dict[Path, Row | None]] = defaultdict(dict)
    finished = []  # each run that did not diverge: its point, and its best epoch
    for number, (point, (config, folder)) in enumerate(zip(points, runs, strict=True), 1):
        if is_rank_zero:
            say(f"run {number} of {len(points)}: {folder}")
        try:
            best = train_point(config, folder, arguments.device)
            finished.append((point, best))
        except Diverged as failure:
            best = None
            if is_rank_zero:
                say(failure)
        except Stopped as stop:
            raise Stopped(stop.signal, "stopped and saved. To go on, repeat this command") from None
        results[tuple(point[key] for key in varied)][folder] = best

    multilabel = ["val_mean_average_precision" in row for _, row in finished]
    if metric == "accuracy" and multilabel and all(multilabel):
        metric = "mean_average_precision"  # of several labels, which are seldom all right
    ranked = sorted(results.items(), key=lambda item: _rank(item[1].values(), metric))
    rows = [_summary(dict(zip(varied, key, strict=True)), found, metric) for key, found in ranked]
    winner = next((row["best"] for row in rows if row["best"]), None)
    if is_rank_zero:
        result = {"metric": metric, "rows": rows, "winner": winner}
        print(json.dumps(result) if arguments.json else _as_text(rows, metric))
        losses = [(point, (row["train_loss"], row["val_loss"])) for point, row in finished]
        for key in keys_without_effect(losses):
            say(f"`{key}` made no difference: each of its values gave the same losses")
    if not winner:
        raise Failure("every run diverged")
    if is_rank_zero:
        stands_for = f"; as a model, {output} stands for it" if _publish(Path(winner)) else ""
        say(f"the best run is {winner}{stands_for}")


def _publish(winner: Path) -> bool:
    """Copies its checkpoint into the sweep's folder, unless that holds another kind of model."""
    copy, runs = winner.with_name(folders.BEST), winner.parent.glob("*/*.safetensors")
    if folders.is_trained(copy.parent) and not (
        copy.exists() and any(filecmp.cmp(copy, run, shallow=False) for run in runs)
    ):
        return False
    replace_file(copy, folders.find_model(winner).read_bytes())
    return True


def _rank(runs: Collection[Row | None], metric: str) -> tuple[float, ...]:
    """A sort key, lowest for the best. The loss breaks ties, which small splits often have."""
    sign = 1 if metric == "loss" else -1
    scores = [(sign * run[f"val_{metric}"], run["val_loss"]) for run in runs if run]
    return None in runs, *map(statistics.mean, zip(*scores or [(0, 0)], strict=True))


def _summary(settings: dict[str, str], runs: dict[Path, Row | None], metric: str) -> dict[str, Any]:
    by_run = {str(folder): run for folder, run in runs.items() if run}
    finished = [run[f"val_{metric}"] for run in by_run.values()]
    return {
        "settings": settings,
        "mean": statistics.mean(finished) if finished else None,
        "spread": statistics.stdev(finished) if len(finished) > 1 else None,
        "runs": len(finished),
        "diverged": len(runs) - len(finished),
        "best": min(by_run, key=lambda run: _rank([by_run[run]], metric), default=None),
    }


def _as_text(rows: list[dict[str, Any]], metric: str) -> str:
    def shown(value: float | None) -> str:
        return "-" if value is None else format(value, ".4f" if metric == "loss" else ".2%")

    keys = list(rows[0]["settings"])
    cells = [
        [
            *row["settings"].values(),
            shown(row["mean"]),
            shown(row["spread"]),
            row["runs"],
            row["diverged"],
        ]
        for row in rows
    ]
    return table(
        [*keys, f"mean val {metric.replace('_', ' ')}", "std", "runs", "diverged"], cells, len(keys)
    )
