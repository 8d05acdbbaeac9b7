"""A data set and a config that train in a fraction of a second."""

import contextlib
import csv
from pathlib import Path

import cv2
import numpy as np
import yaml
from safetensors.numpy import load_file

NETWORK = [
    {"name": "conv", "type": "Conv", "channels": 6, "kernel": 3, "activation": "relu"},
    {"name": "pool", "type": "Pooling"},
    {"name": "dense", "type": "FC", "units": 12, "activation": "relu", "dropout": 0.2},
    {"name": "head", "type": "SoftMax"},
]
WITH_NORM = [*NETWORK[:2], {"name": "norm", "type": "BatchNorm"}, *NETWORK[2:]]
ANY_SIZE = [NETWORK[0], WITH_NORM[2], NETWORK[1] | {"global": True}, NETWORK[3]]


def stripes(count, seed, shape=(10, 8, 3)):
    """Three classes: a bright band at the top, in the middle or at the bottom, in noise."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 3
    images = rng.integers(0, 150, (count, *shape), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[3 * label : 3 * label + 3] += 100
    return images, labels


def write_config(folder, images=70, name="tiny", **sections):
    """Each section is laid over a working one. Returns the config's path."""
    splits = {"train": stripes(images, 0), "test": stripes(23, 1)}
    arrays = {
        f"{s}_{k}": v for s in splits for k, v in zip(("images", "labels"), splits[s], strict=True)
    }
    np.savez(folder / "tiny.npz", **arrays)
    config = {
        "data": {"path": "tiny.npz", "validation": 0.2},
        "network": NETWORK,
        "train": {"epochs": 3, "batch_size": 16},
        "report": False,
    }
    for key, value in sections.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return path


@contextlib.contextmanager
def edited_arrays():
    """Yields the arrays of tiny.npz in the working folder, and then saves them there."""
    with np.load("tiny.npz") as file:
        arrays = dict(file)
    yield arrays
    np.savez("tiny.npz", **arrays)


def probabilities(predictions):
    """Images x classes."""
    return np.array([list(each.probabilities.values()) for each in predictions])


def csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def tensors(run):
    return load_file(Path(run, "last.safetensors"))


def assert_identical(run, other):
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []


def assert_close(run, other, tolerance):
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    assert_tensors_close(ours, theirs, tolerance)


def assert_tensors_close(ours, theirs, tolerance):
    for name in theirs:
        pair = ours[name], theirs[name]
        if name.endswith(".axes"):  # a principal axis has no sign, so compare their projections
            pair = (axes.T @ axes for axes in pair)
        np.testing.assert_allclose(*pair, tolerance, tolerance, False, name)


def save_photos(folder, count, seed, names=("a", "b", "c")):
    for index, (image, label) in enumerate(zip(*stripes(count, seed), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        encoded = cv2.imencode(".png", image[..., ::-1])[1]
        encoded.tofile(folder / names[label] / f"{seed}-{index}.png")
    return folder
