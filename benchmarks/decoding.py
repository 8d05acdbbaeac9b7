"""How fast 12-megapixel JPEGs are prepared: python -m benchmarks.decoding [PHOTO]

Compares the full decoding that training does with the reduced decoding of `predict`.
"""

import sys
import time
from collections.abc import Callable

import cv2
import numpy as np

from cudacnn.data.dataset import Layout
from cudacnn.data.decode import decode
from cudacnn.data.parallel import parallel_map
from cudacnn.data.pixels import to_layout
from cudacnn.data.preprocessing.preparation import prepare

LAYOUT = Layout(shape=(1, 192, 192, 3), dtype="uint8", full_scale=255, fit="crop")
PHOTOS = 32


def camera_jpeg(path: str | None) -> bytes:
    """The photo, or else a random scene, enlarged to 4032x3024 and given a sensor's noise."""
    random = np.random.default_rng(0)
    scene = cv2.imread(path) if path else random.integers(0, 256, (90, 120, 3), np.uint8)
    assert scene is not None, f"cannot read {path}"
    large = cv2.resize(scene, (4032, 3024), interpolation=cv2.INTER_CUBIC)
    return cv2.imencode(".jpg", cv2.add(large, random.integers(0, 8, large.shape, np.uint8)))[
        1
    ].tobytes()


def in_full(encoded: bytes) -> np.ndarray:
    return decode(encoded, lambda photo: to_layout(photo.pixels[None], LAYOUT, 255))


def reduced(encoded: bytes) -> np.ndarray:
    return prepare(encoded, LAYOUT)


def main() -> None:
    encoded = camera_jpeg(sys.argv[1] if len(sys.argv) > 1 else None)
    difference = np.abs(in_full(encoded).astype(int) - reduced(encoded))
    print(f"{len(encoded) / 1e6:.1f} MB; levels differ by {difference.mean():.2f} on average")
    print("| Decoding | Photos a second | CPU time a photo |\n|---|---|---|")
    ways: dict[str, Callable[[bytes], np.ndarray]] = {"in full": in_full, "reduced": reduced}
    for name, way in ways.items():
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in parallel_map(way, [encoded] * PHOTOS):
            pass
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"| {name} | {PHOTOS / wall:.1f} | {1000 * cpu / PHOTOS:.0f} ms |")


if __name__ == "__main__":
    main()
