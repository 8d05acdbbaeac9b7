"""The time that four short commands spend outside their epochs, in this checkout and in another.

    python -m benchmarks.startup CIFAR PHOTOS --baseline CHECKOUT [--device cpu]

CIFAR is the folder of CIFAR-10's files, and PHOTOS has a folder for each of five classes. Without
--device, the commands run over the stand-in for a GPU, which runs no kernel. Each checkout has
its own cache, which a first run of each command fills.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import timeline
from benchmarks.finetune.tasks import FEW, divide_photos
from benchmarks.finetune.trainers import ENVIRONMENT, output_of
from cudacnn.data import find_images
from cudacnn.system.console import table

COMMANDS = ("cifar10-fast", "quickstart", "finetune", "predict")
EMULATOR = "tests/emulator"
STAND_IN = ["tests.emulator", "--through-cupy", "--dry", "--module"]


def measure(checkout: Path, folder: Path, words: list[str], device: str | None) -> list[float]:
    """The seconds outside the epochs: on the clock, and of CPU time."""
    paths = os.pathsep.join([str(folder.parent), str(checkout.absolute())])
    variables = ENVIRONMENT | {"PYTHONPATH": paths, "CUDACNN_CACHE": str(folder / "cache")}
    line = [sys.executable, "-m", *([] if device else STAND_IN), "timeline", *words]
    text = output_of([*line, "--device", device or "cuda"], variables, folder)
    patterns = (
        "ended after (\\S+)",
        f"(\\S+) +\\S+ +{timeline.EPOCHS}",
        "outside the epochs: (\\S+)",
    )
    whole, epochs, cpu = (sum(map(float, re.findall(each, text))) for each in patterns)
    return [whole - epochs, cpu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--device", help="a real one; on the CPU, cifar10-fast is left out")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=COMMANDS, nargs="+", default=COMMANDS)
    parser.add_argument("--keep", type=Path, help="a folder for the caches, to reuse next time")
    arguments = parser.parse_args()
    checkouts = {"ours": Path(__file__).parents[1], "baseline": arguments.baseline}
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.keep or Path(temporary)).absolute()
        if not (scratch / "photos").exists():
            divide_photos(arguments.photos, FEW, 0, scratch / "photos")
        # Both checkouts are timed by one method, over one stand-in.
        shutil.copy(timeline.__file__, scratch)
        shutil.copytree(checkouts["ours"] / EMULATOR, scratch / EMULATOR, dirs_exist_ok=True)
        commands = {
            "cifar10-fast": ["train", "cifar10-fast", f"data.path={arguments.cifar.absolute()}"],
            "quickstart": ["train", "quickstart"],
            "finetune": ["train", "finetune", f"data.path={scratch / 'photos/train'}"],
            "predict": ["predict", "finetune", str(find_images([scratch / "photos/test"])[0])],
        }
        for name in arguments.only:
            if (name, arguments.device) == ("cifar10-fast", "cpu"):
                continue
            times: dict[str, list[list[float]]] = {side: [] for side in checkouts}
            for _ in range(1 + arguments.repeats):
                for side, checkout in checkouts.items():  # in turn, so that drift affects both
                    (folder := scratch / side).mkdir(exist_ok=True)
                    if name != "predict":
                        shutil.rmtree(folder / "Result" / name, ignore_errors=True)
                    times[side].append(measure(checkout, folder, commands[name], arguments.device))
            ours, theirs = (
                map(statistics.median, zip(*t[1:], strict=True)) for t in times.values()
            )
            pairs = zip(ours, theirs, strict=True)
            rows.append([name, *(f"{x:.2f}" for a, b in pairs for x in (a, b, a / b))])
    print(table(["command", "s", "baseline", "ratio", "CPU s", "baseline", "ratio"], rows))


if __name__ == "__main__":
    main()
