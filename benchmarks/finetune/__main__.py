"""The `finetune` recipe beside timm_probe.py, on three tasks. Each seed draws its own images.

    python -m benchmarks.finetune PHOTOS [--seeds 0 1 2] [--tasks few all fashion] [KEY=VALUE ...]

PHOTOS has a folder for each class. `few` trains on 20 of each class, `all` on nine tenths of them,
and `fashion` on 1,000 Fashion-MNIST images as PNG files. `network=NAME` changes both backbones.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.finetune.tasks import FEW, divide_photos, draw_fashion, warm_up_task
from benchmarks.finetune.trainers import Cudacnn, Result, timm_probe
from cudacnn.config import load_config
from cudacnn.system.console import say, table

TASKS = {"few": f"{FEW} photos a class", "all": "all the photos", "fashion": "1,000 Fashion-MNIST"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    parser.add_argument("--fashion", type=Path, help="its idx files, in place of a download")
    parser.add_argument("--no-peer", action="store_true", help="leave out timm_probe.py")
    parser.add_argument("--baseline", type=Path, help="another checkout, whose recipe also runs")
    arguments = parser.parse_intermixed_args()
    lay_out = {
        "few": functools.partial(divide_photos, arguments.photos, FEW),
        "all": functools.partial(divide_photos, arguments.photos, None),
        "fashion": functools.partial(draw_fashion, arguments.fashion),
    }
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        ours, warm_up = Cudacnn(scratch / "ours"), warm_up_task(arguments.photos, scratch)
        ours.train(warm_up, 0, arguments.overrides)
        trainers: dict[str, Callable[[Path, int], Result]] = {
            "finetune": functools.partial(ours.measure, overrides=arguments.overrides)
        }
        if not arguments.no_peer:
            weights = str(load_config("finetune", arguments.overrides).train.weights)
            hf_hub_download(weights, "model.safetensors")
            timm_probe(warm_up, weights)
            trainers["timm_probe.py"] = lambda task, seed: timm_probe(task, weights)
        if arguments.baseline:
            trainers["baseline"] = Cudacnn(scratch / "baseline", arguments.baseline).measure
        for task in arguments.tasks:
            results: dict[str, list[Result]] = {name: [] for name in trainers}
            for seed in arguments.seeds:
                lay_out[task](seed, folder := scratch / f"{task}-{seed}")
                for name, trainer in trainers.items():
                    results[name].append(trainer(folder, seed))
                    say(f"{task}, seed {seed}, {name}: {results[name][-1]}")
            for name, each in results.items():
                accuracy, seconds = map(statistics.mean, zip(*each, strict=True))
                by_seed = ", ".join(f"{result.accuracy:.1%}" for result in each)
                rows.append([TASKS[task], name, by_seed, f"{accuracy:.1%}", f"{seconds:.1f} s"])
    print(table(["data", "trainer", "test accuracy by seed", "mean", "whole command"], rows, 3))


if __name__ == "__main__":
    main()
