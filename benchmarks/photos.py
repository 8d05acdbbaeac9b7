"""How photos scale with the cores, beside a PyTorch DataLoader: python -m benchmarks.photos

Times the first load of a folder of 500x375 JPEGs, with its search for near-copies, and `predict` on
them on a GPU. Each runs in a new process, and is timed after its imports. Without a GPU, the
stand-in serves, and its imitation of the driver and of the card's copies counts in the main thread.

Two things cannot run in parallel: the main thread, and whatever holds the GIL, which py-spy
measures if it is installed. The larger of them bounds the rate on any number of cores.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import psutil

from cudacnn.kernels.cuda import device_count
from cudacnn.kernels.host import core_count

SIDE, CROP = 256, 224  # as in the resnet50 recipe
CLASSES, FEW = 10, 40
SAMPLES_A_SECOND = 200
NETWORK = [{"type": "Conv", "channels": 8, "kernel": 16, "stride": 16}, {"type": "SoftMax"}]


def generate(root: Path, count: int, sources: list[Path]) -> None:
    """Each photo is a mosaic of six random crops, so that few are near-copies."""
    rng = np.random.default_rng(0)
    scenes = [cv2.imread(str(path)) for path in sources[:500]]
    scenes = scenes or list(rng.integers(0, 256, (500, 40, 40, 3), np.uint8))
    scenes = [cv2.resize(scene, (320, 320), interpolation=cv2.INTER_CUBIC) for scene in scenes]
    for number in range(count + FEW):
        crops = zip(rng.integers(len(scenes), size=6), *rng.integers(0, 130, (2, 6)), strict=True)
        tiles = [scenes[at][top : top + 188, left : left + 167] for at, top, left in crops]
        photo = np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])])[:375, :500]
        folder = root / ("photos" if number < count else "few") / str(number % CLASSES)
        folder.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.jpg"), photo, [cv2.IMWRITE_JPEG_QUALITY, 90])


class ImageFolder:
    """What torchvision's does with Resize(256), CenterCrop(224) and PILToTensor."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(map(str, folder.glob("*/*.jpg")))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> object:
        import torch
        from PIL import Image

        with Image.open(self.paths[at]) as file:
            image = file.convert("RGB")
        width, height = (SIDE * length // min(image.size) for length in image.size)
        left, top = (width - CROP) // 2, (height - CROP) // 2
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.array(image.crop((left, top, left + CROP, top + CROP)))
        return torch.from_numpy(pixels).permute(2, 0, 1)


def data_loader(root: Path) -> Callable[[], object]:
    from torch.utils.data import DataLoader

    return lambda: sum(
        map(len, DataLoader(ImageFolder(root / "photos"), 64, num_workers=core_count()))
    )


def first_load(root: Path) -> Callable[[], object]:
    from cudacnn.data.load import load_dataset
    from cudacnn.data.options import DataOptions

    for kind in "photos", "copies", "statistics":
        shutil.rmtree(root / "cache" / kind, ignore_errors=True)
    return lambda: load_dataset(DataOptions(path=str(root / "photos"), size=SIDE, channels=3))


def predict(root: Path) -> Callable[[], object]:
    from cudacnn.cli.main import main

    def command(folder: str) -> None:
        table = root / f"{folder}.csv"
        table.unlink(missing_ok=True)
        arguments = root / "run", root / folder, "--csv", table, "--device=cuda"
        assert main(["predict", *map(str, arguments)]) == 0

    command("few")  # imports the rest, and compiles the kernels
    return lambda: command("photos")


SUBJECTS = {"DataLoader": data_loader, "first load": first_load, "predict": predict}


def cpu_seconds() -> float:
    """CPU time of this process and of its children, living or not."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children()))


def timed(work: Callable[[], object], root: Path, spies: bool) -> dict[str, float]:
    clocks = {"wall": time.perf_counter, "cpu": cpu_seconds, "main": time.thread_time}
    if spies:
        options = f"record --gil --nonblocking -f raw -r {SAMPLES_A_SECOND} -p {os.getpid()} -o"
        spy = subprocess.Popen(["py-spy", *options.split(), root / "gil"], stdout=subprocess.PIPE)
        spy.stdout.readline()
    starts = {name: clock() for name, clock in clocks.items()}
    work()
    seconds = {name: clock() - starts[name] for name, clock in clocks.items()}
    if not spies:
        return seconds
    spy.send_signal(signal.SIGINT)
    spy.communicate()
    samples = sum(int(line.split()[-1]) for line in (root / "gil").read_text().splitlines())
    return {"gil": samples / SAMPLES_A_SECOND}


def measure(subject: str, root: Path, *flags: str) -> dict[str, float]:
    from tests.emulator import standin

    needs_stand_in = subject == "predict" and not device_count()
    environment = standin.environment(dry=True) if needs_stand_in else None
    command = [sys.executable, "-m", "benchmarks.photos", "--subject", subject, root, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def compare(root: Path, count: int, subjects: list[str]) -> None:
    import cudacnn

    data = {"path": root / "few", "size": SIDE}
    config = {"data": data, "network": NETWORK, "augment": {"crop": SIDE - CROP}, "report": False}
    cudacnn.train(config, {"train.epochs": 1, "train.batch_size": 64}, output=root / "run")
    print(f"{count:,} photos on {core_count()} cores. Times are in ms a photo.")
    print("| | Photos a second | CPU time | In the main thread | Under the GIL |")
    print("|---|---|---|---|---|")
    for subject in subjects:
        seconds = measure(subject, root)
        if subject != "DataLoader" and shutil.which("py-spy"):
            seconds |= measure(subject, root, "--spy")  # apart, since spying takes time
        cells = [
            f"{1000 * seconds[name] / count:.3f}" if name in seconds else ""
            for name in ("cpu", "main", "gil")
        ]
        print(f"| {subject} | {count / seconds['wall']:,.0f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="JPEGs to make the photos from")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--subject", help=argparse.SUPPRESS)
    parser.add_argument("--spy", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if subject := SUBJECTS.get(arguments.subject):
        print(json.dumps(timed(subject(arguments.folder), arguments.folder, arguments.spy)))
        return
    with tempfile.TemporaryDirectory() as name:
        os.environ["CUDACNN_CACHE"] = str(Path(name, "cache"))
        sources = sorted(arguments.folder.rglob("*.jpg")) if arguments.folder else []
        generate(Path(name), arguments.count, sources)
        compare(Path(name), arguments.count, arguments.only)


if __name__ == "__main__":
    main()
