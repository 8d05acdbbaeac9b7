"""The photos on which release 0.1 trained the checkpoints in tests/fixtures/version1/photos.

It read each set rightly, and each would be read differently, or refused, if it were new.
"""

import numpy as np

from tests.data.files import save_photo

CLASSES = ("ant", "bee", "cow")
CONFIG = """
data: {{path: {path}}}
network: [{{name: head, type: SoftMax}}]
train: {{epochs: 2, batch_size: 8}}
report: false
"""
PATHS = {"columns": "table/labels.csv", "subfolders": "folders", "table_beside": "both"}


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
    for name, path in PATHS.items():
        (root / f"{name}.yaml").write_text(CONFIG.format(path=path))
