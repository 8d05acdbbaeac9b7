"""CPU seconds to list photos, before any is decoded: python -m benchmarks.listing [COUNT]"""

import sys
import tempfile
import time
from pathlib import Path

from cudacnn.data.sources import open_source

CLASSES = 100
REPEATS = 5


def generate(root: Path, count: int) -> None:
    """Listing opens no photo, so empty files will do."""
    rows = [(f"class{n % CLASSES}/{n}.jpg", f"class{n % CLASSES}") for n in range(count)]
    for label in range(CLASSES):
        (root / f"photos/class{label}").mkdir(parents=True)
    for path, _ in rows:
        (root / "photos" / path).touch()
    lines = [f"photos/{path},{label}\n" for path, label in rows]
    (root / "labels.csv").write_text("".join(["path,label\n", *lines]))


def seconds(path: Path) -> float:
    start = time.process_time()
    open_source(path)
    return time.process_time() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        generate(root, int(sys.argv[1]) if sys.argv[1:] else 100_000)
        cases = {"class folders": root / "photos", "a table": root / "labels.csv", "both": root}
        for name, path in cases.items():
            print(f"{name}: {min(seconds(path) for _ in range(REPEATS)):.2f} s", flush=True)


if __name__ == "__main__":
    main()
