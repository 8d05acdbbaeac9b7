"""Writes small data sets in each format."""

import gzip
import struct

import numpy as np
from PIL import Image

from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.data.provenance import Provenance


def load(path, **options):
    return load_dataset(DataOptions(path=str(path), **options))


def load_unsplit(path, **options):
    """Holds no image out, so that the training split has them all, in order."""
    return load(path, validation=0, test=0, **options)


def provenance_of(data, **options):
    options = DataOptions(**options | {"path": str(options.get("path", "gone"))})
    return Provenance.of(options, data)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def pixels_of(split):
    return split.read(split.rows)


def assert_prepare_agrees(split, preprocessing):
    """Prediction must see each photo as training does."""
    assert np.array_equal([prepare(path, preprocessing) for path in split.paths], pixels_of(split))


def save_photo(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def save_folder(root, counts, seed=0):
    """`counts` maps a class folder to the number of its photos, which all differ."""
    for at, (name, count) in enumerate(counts.items()):
        for number in range(count):
            save_photo(root / name / f"{number}.png", noise(6, 8, 3, seed=[seed, at, number]))
    return root


def save_npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def save_idx(folder, zipped=False):
    folder.mkdir(exist_ok=True)
    for seed, (prefix, count) in enumerate({"train": 20, "t10k": 6}.items()):
        labels = np.arange(count, dtype=np.uint8) % 2
        for name, array in {
            "images-idx3": noise(count, 5, 4, seed=seed),
            "labels-idx1": labels,
        }.items():
            content = gzip.compress(idx_bytes(array), mtime=0) if zipped else idx_bytes(array)
            (folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}").write_bytes(content)
    return folder


def cifar_bytes(images, *label_columns):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([*label_columns, planes]).astype(np.uint8).tobytes()
