"""How often `finetune` finds a rare class, and whether its probabilities are honest.

    python -m benchmarks.rare_class RARE_PHOTOS COMMON_PHOTOS [--seeds N]

Each run has 8 rare photos among 152 common ones. The other photos are scored, and are weighted so
that the rare class has the same share of them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import cudacnn
from cudacnn.data import find_images
from cudacnn.system.console import table

COUNTS = {"rare": 8, "common": 152}
SCORED = 80  # of each class


def measure(folders: dict[str, Path], seed: int, run: Path) -> list[float]:
    """The recall, and three shares of all images: called rare, claimed to be so, and rightly."""
    rng = np.random.default_rng(seed)
    paths = {name: rng.permutation(find_images([at])).tolist() for name, at in folders.items()}
    images = [path for name, count in COUNTS.items() for path in paths[name][:count]]
    labels = [name for name, count in COUNTS.items() for _ in range(count)]
    keys = "data.test=0", "report=false"
    model = cudacnn.load(cudacnn.train("finetune", *keys, images=images, labels=labels, output=run))
    called, claimed = {}, 0.0
    for name, count in COUNTS.items():
        answers, share = model.predict(paths[name][count:][:SCORED]), count / len(images)
        confidence = np.array([each.probability * (each.label == "rare") for each in answers])
        called[name], claimed = share * (confidence > 0).mean(), claimed + share * confidence.mean()
    recall = called["rare"] * len(images) / COUNTS["rare"]
    return [recall, sum(called.values()), claimed, called["rare"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rare", type=Path)
    parser.add_argument("common", type=Path)
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    folders = {name: getattr(arguments, name) for name in COUNTS}
    with tempfile.TemporaryDirectory() as scratch:
        runs = [measure(folders, seed, Path(scratch, str(seed))) for seed in range(arguments.seeds)]
    recall, called, claimed, right = np.mean(runs, 0)
    row = [f"{value:.1%}" for value in (recall, claimed / called, right / called)]
    print(table(["recall", "mean probability of its answers", "precision"], [row]))


if __name__ == "__main__":
    main()
