"""The photos on which earlier releases trained the checkpoints in tests/fixtures/version*/photos.

Each set would be read differently, or would raise a question, if it were new.
"""

import shutil

import numpy as np

from tests.data.files import save_photo

CLASSES = ("ant", "bee", "cow")
CONFIG = """
data: {{path: {path}}}
network: [{{name: head, type: SoftMax}}]
train: {{epochs: 2, batch_size: 8}}
report: false
"""
PATHS = {
    1: {"columns": "table/labels.csv", "subfolders": "folders", "table_beside": "both"},
    2: {
        "dropped_class": "wrestling",
        "dropped_label": "table/regions.csv",
        "merged_names": "table/aircraft.txt",
        "weighted": "table/grams.csv",
        "named_splits": "spanish",
    },
}


def write_sets(root):
    rows = []
    for n in range(36):
        label, place = CLASSES[n % 3], ("indoor", "outdoor")[n % 2]
        pixels = (np.arange(16).reshape(4, 4) + n + 2) ** 5 % 199 + 20 * (n % 3)
        for name in f"table/{n}", f"folders/{label}/{place}/{n}", f"both/{label}/{n}":
            save_photo(root / f"{name}.png", pixels.astype(np.uint8))
        rows.append((n, label))
    lines = [f"{n}.png,{label},P{n // 6},{n % 4 == 0}" for n, label in rows]
    (root / "table/labels.csv").write_text("\n".join(["path,label,patient_id,is_valid", *lines]))
    lines = [f"{label}/{n}.png,{label}" for n, label in reversed(rows)]
    (root / "both/index.csv").write_text("\n".join(["path,label", *lines]))
    write_misread_sets(root)
    for name, path in (PATHS[1] | PATHS[2]).items():
        (root / f"{name}.yaml").write_text(CONFIG.format(path=path))


def write_misread_sets(root):
    for n in range(36):
        label, split = ("guard", "mount", "submission")[n % 3], ("entrenamiento", "prueba")[n > 26]
        for name in f"wrestling/{label}/{n}", f"spanish/{split}/{CLASSES[n % 3]}/{n}":
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / f"table/{n}.png", root / f"{name}.png")
    tables = {
        "regions.csv": ("path,label", [",EU", ",NA", ",AS"]),
        "aircraft.txt": ("", [" A310", " Cessna 172", " Cessna 208"]),
        "grams.csv": ("path,label,weight", [",berry,14", ",mango,205", ",berry,16"]),
    }
    for name, (header, cells) in tables.items():
        lines = [f"{n}.png{cells[n % 3]}" for n in range(36)]
        (root / "table" / name).write_text("\n".join([header, *lines]))
