"""Distils `finetune` into a small network, from 20 labelled photos a class and 600 without labels.

    python -m benchmarks.finetune.distillation PHOTOS [KEY=VALUE ...] [--seeds 0 1 2]

PHOTOS has a folder for each class. Each seed draws its own photos, and tests on all the others.
The keys apply to the student, which is MobileNetV3-large unless they name another `network`.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.finetune.tasks import FEW, divide_photos, take_unlabelled
from benchmarks.finetune.trainers import Cudacnn
from cudacnn.system.console import say, table

UNLABELLED = 600
COLUMNS = {
    "teacher": "{:.1%}",
    "student": "{:.1%}",
    "its int8 export": "{:.1%}",
    "that file": "{:.1f} MB",
    "training the student": "{:.0f} s",
}


def distil(photos: Path, seed: int, overrides: Sequence[str], scratch: Path) -> list[float]:
    """One figure for each of `COLUMNS`."""
    divide_photos(photos, FEW, seed, task := scratch / "photos")
    unlabelled = take_unlabelled(task, UNLABELLED, seed)
    teacher, student = Cudacnn(scratch / "teacher"), Cudacnn(scratch / "student")
    taught = f"train.teacher={teacher.run}", f"data.unlabelled={unlabelled}"
    large = teacher.measure(task, seed)
    small = student.measure(task, seed, ["network=mobilenetv3_large", *taught, *overrides])
    say(f"seed {seed}, teacher: {large}, student: {small}")
    # On the run's ten validation photos, one changed answer would make `export` refuse.
    onnx = scratch / "student.onnx"
    student.command("export", student.run, onnx, "--weights", "int8", "--data", task / "test")
    megabytes = onnx.stat().st_size / 1e6
    return [large.accuracy, small.accuracy, student.accuracy(onnx, task), megabytes, small.seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_intermixed_args()
    rows = {}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            rows[str(seed)] = distil(arguments.photos, seed, arguments.overrides, Path(scratch))
    rows["mean"] = np.mean(list(rows.values()), 0).tolist()
    cells = [[name, *map(str.format, COLUMNS.values(), row)] for name, row in rows.items()]
    print(table(["seed", *COLUMNS], cells))


if __name__ == "__main__":
    main()
