"""How loading and training on a photo folder scale: python -m benchmarks.data_scale [COUNT ...]"""

import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

import cudacnn
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions

SIZE = 64
CLASSES = 10
NETWORK = [{"type": "Conv", "channels": 8, "kernel": 4, "stride": 4}, {"type": "SoftMax"}]


def generate(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
    for number in range(count):
        photo = cv2.resize(random.integers(0, 256, (6, 8, 3), np.uint8), (96, 72))
        cv2.imwrite(str(folder / str(number % CLASSES) / f"{number}.jpg"), photo)


def measure(folder: Path) -> str:
    options = DataOptions(path=str(folder), size=SIZE)
    marks = [time.perf_counter()]
    for _ in ("decoding", "from the cache"):
        load_dataset(options)
        marks.append(time.perf_counter())
    config = {"data": options.resolved(), "network": NETWORK, "report": False}
    cudacnn.train(config, "train.epochs=1", output=folder.with_name("run"))
    seconds = np.diff([*marks, time.perf_counter()])
    images = load_dataset(options).train.images
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    cells = [f"{len(images):,}", f"{images.nbytes / 1e6:,.0f} MB"]
    return " | ".join([*cells, *(f"{s:.2f} s" for s in seconds), f"{peak / 1e6:.0f} MB"])


def main() -> None:
    print("| Photos | Pixels | First load | Later loads | A one-epoch run | Peak memory |")
    print("|---|---|---|---|---|---|")
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CUDACNN_CACHE"] = str(Path(scratch, "cache"))
            generate(Path(scratch, "photos"), count)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                print(f"| {fresh.submit(measure, Path(scratch, 'photos')).result()} |", flush=True)


if __name__ == "__main__":
    main()
