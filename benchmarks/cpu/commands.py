"""Whole commands, from start to exit."""

import statistics
import tempfile
import timeit
from collections.abc import Collection
from pathlib import Path

import cv2
import numpy as np

from benchmarks.cpu.measuring import Rows, in_new_process
from benchmarks.cpu.predicting import trained_briefly
from benchmarks.recipe import cudacnn


def table(only: Collection[str]) -> Rows:
    yield "Command", "With an empty cache, s", "Afterwards, s"
    with tempfile.TemporaryDirectory() as scratch:
        folder, photo = Path(scratch), str(Path(scratch, "photo.jpg"))
        coarse = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
        cv2.imwrite(photo, cv2.resize(coarse, (1600, 1200)))
        resnet = in_new_process(trained_briefly, "resnet18", folder / "resnet")
        commands = {
            "`train quickstart`": lambda n: ("train", "quickstart", f"--output={folder}/run{n}"),
            "`predict` on one photo, with that model": lambda n: (
                "predict",
                folder / "run0",
                photo,
            ),
            "`predict` on one photo, with ResNet-18": lambda n: ("predict", resnet, photo),
        }
        for number, (name, words) in enumerate(commands.items()):
            cache = {"CUDACNN_CACHE": str(folder / f"cache{number}")}
            cold, *warm = (_seconds(words(run), cache) for run in range(4 if number else 2))
            yield name, f"{cold:.2f}", f"{statistics.median(warm):.2f}"


def _seconds(words: tuple[object, ...], variables: dict[str, str]) -> float:
    return timeit.timeit(lambda: cudacnn(*words, "--device=cpu", variables=variables), number=1)
