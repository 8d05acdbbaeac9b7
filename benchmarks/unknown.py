"""How many genuine images and strangers a model calls unknown, and its calibration error.

    python -m benchmarks.unknown PHOTOS OTHER_DATA... [--seeds N]

`finetune` learns from 20 photos of each class but one, and the class that is left out gives the
similar strangers. Then `quickstart` is trained, and another small network learns from scratch from
each other data set and from the photos. Every model meets the other sets, noise and drawings.
"""

import argparse
import string
import tempfile
from pathlib import Path

import cv2
import numpy as np

import cudacnn
from benchmarks.finetune.tasks import FEW
from cudacnn.api.classifier import Classifier
from cudacnn.data import find_images
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.runs.calibration import Calibration
from cudacnn.system.console import table

SCORED = 60  # by `finetune`: images of each class, and of each other set
STRANGERS = 300  # of each set, for the small networks
WIDTHS_AND_STRIDES = (16, 1), (32, 2), (64, 2), (128, 2)
CONV = {"type": "Conv", "kernel": 3, "padding": "same", "bias": False}
NORM = {"type": "BatchNorm", "activation": "relu"}
NETWORK = [
    *(each for c, s in WIDTHS_AND_STRIDES for each in (CONV | {"channels": c, "stride": s}, NORM)),
    {"type": "Pooling", "global": True, "mode": "average"},
    {"type": "SoftMax"},
]


def unknown(model: Classifier, images: list) -> float:
    return float(np.mean([answer.unknown for answer in model.predict(images)]))


def measure(model: Classifier, strangers: dict[str, list], **genuine: list) -> dict[str, float]:
    result = model.test(**genuine)
    shares = {name: unknown(model, images) for name, images in strangers.items()}
    model.models[0].calibration = Calibration()  # type: ignore[misc]
    errors = result["calibration_error"], model.test(**genuine)["calibration_error"]
    named = dict(zip(("calibration error", "uncalibrated"), errors, strict=True))
    return {"genuine": result["unknown"] / result["images"], **shares, **named}


def images_of(options: DataOptions) -> list:
    split = load_dataset(options).train
    return list(split.read(split.rows[split.spread(STRANGERS)])[:, 0])


def drawing(rng: np.random.Generator) -> np.ndarray:
    """A page of text, or a few shapes on a plain colour."""
    if rng.random() < 0.5:
        page = np.full((128, 128, 3), rng.integers(200, 256), np.uint8)
        for top in range(14, 128, rng.integers(12, 24)):
            line = "".join(rng.choice([*string.ascii_letters, *5 * " "], 20))
            cv2.putText(page, line, (3, top), 0, 0.4, (20, 20, 20), 1, cv2.LINE_AA)
        return page
    page = np.full((128, 128, 3), rng.integers(0, 256, 3), np.uint8)
    for _ in range(rng.integers(1, 4)):
        corner, other, centre = rng.integers(0, 128, (3, 2)).tolist()
        cv2.rectangle(page, corner, other, rng.integers(0, 256, 3).tolist(), cv2.FILLED)
        cv2.circle(page, centre, other[0] // 3, rng.integers(0, 256, 3).tolist(), cv2.FILLED)
    return page


def fine_tuned(photos: Path, strangers: dict[str, list], seed: int, run: Path) -> dict[str, float]:
    rng, folders = np.random.default_rng(seed), sorted(filter(Path.is_dir, photos.iterdir()))
    by_class = {each.name: rng.permutation(find_images([each])).tolist() for each in folders}
    strangers = strangers | {photos.name: by_class.pop(folders[seed % len(folders)].name)}
    given, new = (
        {
            "images": [path for paths in by_class.values() for path in paths[part]],
            "labels": [name for name, paths in by_class.items() for _ in paths[part]],
        }
        for part in (slice(FEW), slice(FEW, FEW + SCORED))
    )
    model = cudacnn.load(cudacnn.train("finetune", **given, output=run))
    return measure(model, {name: images[:SCORED] for name, images in strangers.items()}, **new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3, help="runs of `finetune`")
    arguments = parser.parse_args()
    photos, rng = arguments.photos, np.random.default_rng(0)
    strangers = {path.name: images_of(DataOptions(path=str(path))) for path in arguments.others}
    strangers |= {
        "quickstart": images_of(DataOptions(dataset="quickstart")),
        photos.name: rng.permutation(find_images([photos]))[:STRANGERS].tolist(),
        "noise": list(rng.integers(0, 256, (STRANGERS, 64, 64, 3), np.uint8)),
        "drawings": [drawing(rng) for _ in range(STRANGERS)],
    }
    keys = {path.name: [f"data.path={path}"] for path in arguments.others}
    keys |= {
        "quickstart": [],
        photos.name: [f"data.path={photos}", "data.size=32", "data.test=0.25"],
    }
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            run = Path(scratch, f"finetune-{seed}")
            results[run.name] = fine_tuned(photos, strangers, seed, run)
        for name, own in keys.items():
            network = {"network": NETWORK} if own else {}
            run = cudacnn.train("quickstart", network, *own, output=Path(scratch, name))
            results[f"from scratch on {name}"] = measure(cudacnn.load(run), strangers)
    rows = [[name, *(f"{value:.1%}" for value in row.values())] for name, row in results.items()]
    print(table(["model", *results["from scratch on quickstart"]], rows))


if __name__ == "__main__":
    main()
