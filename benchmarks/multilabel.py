"""The mean average precision of `finetune` on sheets that each hold one to three photos.

    python -m benchmarks.multilabel PHOTOS [--seeds N] [--keep FOLDER]

PHOTOS has a folder for each class. A sheet has two by two cells, of which the spare ones are grey,
and its labels are its photos' classes. The training and test sheets share no photo.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import cudacnn
from cudacnn.data import find_images
from cudacnn.system.console import table

SHEETS = {"train": 200, "test": 200}
CELL = 224  # pixels a side
FIGURES = ("mean_average_precision", "f1", "accuracy")


def draw_sheets(photos: Path, seed: int, folder: Path) -> Path:
    """Returns their table, which has a list of labels in a cell."""
    rng, lines = np.random.default_rng(seed), ["image,labels,split"]
    distinct = {path.read_bytes(): path for path in find_images([photos])}
    pools = np.array_split(rng.permutation([*distinct.values()]), len(SHEETS))
    (folder / "sheets").mkdir(parents=True)
    for (split, count), pool in zip(SHEETS.items(), pools, strict=True):
        unused = iter(np.resize(pool, 3 * count))
        for index in range(count):
            sheet, labels = Image.new("RGB", (2 * CELL, 2 * CELL), "grey"), set()
            for cell in rng.permutation(4)[: rng.integers(1, 4)]:
                with Image.open(path := next(unused)) as photo:
                    corner = CELL * (cell % 2), CELL * (cell // 2)
                    sheet.paste(ImageOps.fit(photo, (CELL, CELL)), corner)
                labels.add(path.parent.name)
            sheet.save(folder / (name := f"sheets/{split}{index}.jpg"), quality=90)
            lines.append(f"{name},{';'.join(sorted(labels))},{split}")
    (listing := folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return listing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder for the sheets and the runs")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            folder = Path(arguments.keep or scratch, str(seed))
            keys = (
                f"data.path={draw_sheets(arguments.photos, seed, folder)}",
                "data.multilabel=true",
            )
            result = cudacnn.load(cudacnn.train("finetune", *keys, output=folder / "run")).test()
            rows.append([str(seed), *(f"{result[name]:.3f}" for name in FIGURES)])
    print(table(["seed", *FIGURES], rows))


if __name__ == "__main__":
    main()
