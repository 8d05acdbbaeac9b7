"""Makes some MNIST labels wrong, and counts those that `train --folds` ranks near the top.

python -m benchmarks.wrong_labels [KEY=VALUE ...] [--data MNIST_FOLDER] [--seeds N]
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import cudacnn
from cudacnn.data import DataSplit
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.runs.folders import OUT_OF_FOLD
from cudacnn.system.console import table

IMAGES, WRONG, TOP_ROWS, FOLDS = 3000, 30, 60, 3  # 1% wrong, looked for in the first 2%
TARGET = 0.8


def ranks_of_wrong_labels(
    mnist: DataSplit, seed: int, recipe: str, overrides: list[str], output: Path
) -> np.ndarray:
    """The row of out_of_fold.csv, from 0, of each label that was changed to another at random."""
    rng = np.random.default_rng(seed)
    sample = mnist.select(rng.choice(len(mnist), IMAGES, replace=False))
    labels, wrong = sample.labels.copy(), rng.choice(IMAGES, WRONG, replace=False)
    labels[wrong] = (labels[wrong] + rng.integers(1, 10, WRONG)) % 10
    images = sample.read(sample.rows)[:, 0]
    cudacnn.train(recipe, *overrides, images=images, labels=labels, folds=FOLDS, output=output)
    with (output / OUT_OF_FOLD).open(newline="") as file:
        order = [int(row["path"]) for row in csv.DictReader(file)]
    return np.flatnonzero(np.isin(order, wrong))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--data", help="a folder of MNIST's files; by default they are downloaded")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="keeps the runs there")
    arguments = parser.parse_args()
    mnist = load_dataset(DataOptions(dataset="mnist", path=arguments.data, validation=0.0)).train
    rows, found = [], []
    with tempfile.TemporaryDirectory() as temporary:
        for seed in range(arguments.seeds):
            output = (arguments.output or Path(temporary)) / f"seed-{seed}"
            ranks = ranks_of_wrong_labels(
                mnist, seed, arguments.recipe, arguments.overrides, output
            )
            found.append(int((ranks < TOP_ROWS).sum()))
            rows.append([seed, f"{found[-1]} of {WRONG}", ranks.max() + 1])
    print(table(["seed", f"in the first {TOP_ROWS} rows", "row of the last"], rows))
    if (share := sum(found) / (WRONG * len(found))) < TARGET:
        raise SystemExit(f"{share:.0%} were found, which is under the target of {TARGET:.0%}")
    print(f"{share:.0%} were found")


if __name__ == "__main__":
    main()
