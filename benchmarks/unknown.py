"""How many genuine images and strangers a model calls unknown, and its calibration error.

    python -m benchmarks.unknown PHOTOS OTHER_DATA... [--seeds N]

`finetune` learns from 20 photos of each class but one, and the class that is left out gives the
similar strangers. Each other data set gives far strangers. `quickstart` then meets them all.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import cudacnn
from benchmarks.finetune.tasks import FEW
from cudacnn.api.classifier import Classifier
from cudacnn.data import DataOptions, find_images, load_dataset
from cudacnn.runs.calibration import Calibration
from cudacnn.system.console import table

SCORED = 60  # images of each class, and of each other set


def unknown(model: Classifier, images: list) -> float:
    return float(np.mean([answer.unknown for answer in model.predict(images)]))


def measure(model: Classifier, strangers: dict[str, list], **genuine: list) -> dict[str, float]:
    result = model.test(**genuine)
    shares = {name: unknown(model, images) for name, images in strangers.items()}
    model.models[0].calibration = Calibration()  # type: ignore[misc]
    errors = result["calibration_error"], model.test(**genuine)["calibration_error"]
    named = dict(zip(("calibration error", "uncalibrated"), errors, strict=True))
    return {"genuine": result["unknown"] / result["images"], **shares, **named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    far = {}
    for path in arguments.others:
        split = load_dataset(DataOptions(path=str(path))).train
        far[path.name] = list(split.read(split.rows[split.spread(SCORED)])[:, 0])
    folders = sorted(path for path in arguments.photos.iterdir() if path.is_dir())
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            rng = np.random.default_rng(seed)
            photos = {each.name: rng.permutation(find_images([each])).tolist() for each in folders}
            similar = photos.pop(folders[seed % len(folders)].name)[:SCORED]
            given, new = (
                {
                    "images": [path for paths in photos.values() for path in paths[part]],
                    "labels": [name for name, paths in photos.items() for _ in paths[part]],
                }
                for part in (slice(FEW), slice(FEW, FEW + SCORED))
            )
            run = cudacnn.train("finetune", **given, output=Path(scratch, str(seed)))
            results[f"finetune {seed}"] = measure(
                cudacnn.load(run), {"photos": similar} | far, **new
            )
        model = cudacnn.load(cudacnn.train("quickstart", output=Path(scratch, "quickstart")))
        results["quickstart"] = measure(model, {"photos": similar} | far)
    rows = [[name, *(f"{value:.1%}" for value in row.values())] for name, row in results.items()]
    print(table(["model", *results["quickstart"]], rows))


if __name__ == "__main__":
    main()
