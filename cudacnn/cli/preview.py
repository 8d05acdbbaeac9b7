import argparse
from pathlib import Path

import cv2
import numpy as np

from cudacnn.cli.arguments import add_config, add_device
from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.errors import InputError
from cudacnn.inference.voting import VotingViews
from cudacnn.kernels import records
from cudacnn.kernels.tensor import Tensor, constant
from cudacnn.system.console import printable, say
from cudacnn.system.devices import open_device
from cudacnn.system.files import replace_file, require_replaceable
from cudacnn.training.step.engine import Engine

ROWS, EPOCHS = 8, 9
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
TILE_PIXELS, GAP = 96, 4
MARK = b"cudacnn preview"  # follows the image data, where decoders ignore it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default="preview.png", help="by default %(default)s"
    )
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output.suffix.lower() not in SUFFIXES:
        raise InputError(f"{output} must end in an image format's suffix: {' '.join(SUFFIXES)}")
    require_replaceable(output, MARK, "a preview")
    config = load_config(arguments.config, arguments.overrides)
    backend = open_device(arguments.device, config.train)
    say(f"device: {backend.description}")
    dataset = load_dataset(config.data)
    engine = Engine(config, dataset, "fp32", streams=True)
    transform, preprocessing = engine.transform, dataset.preprocessing
    samples = dataset.train.spread(ROWS)

    def render(views: np.ndarray, training: bool) -> np.ndarray:
        rows, places = np.unique(views["image"], return_inverse=True)
        views["image"] = places.reshape(views.shape)
        targets = np.zeros(len(views), records.TARGET)
        targets["key"] = views["key"][:, 0]
        images = constant("images", dataset.train.read(rows))
        given = constant("views", views), constant("targets", targets)
        images.dtype = np.dtype(preprocessing.dtype)
        batch = Tensor("batch", (len(views), *engine.network.shape), persistent=True)
        [augment] = backend.load([[transform.source(images, training)(*given, batch)]])
        augment()
        return backend.read(batch)() * preprocessing.std + preprocessing.mean

    plain = np.full((len(samples), 1), VotingViews.of(transform, None).views[0])
    plain["image"][:, 0] = dataset.train.rows[samples]
    columns = [render(plain, training=False)]
    columns += [render(engine.batches.views_of(e, samples), training=True) for e in range(EPOCHS)]
    replace_file(output, cv2.imencode(output.suffix, _sheet(columns))[1].tobytes() + MARK)
    active = config.augment.model_dump(exclude_defaults=True)
    say(f"augmentation: {', '.join(f'{key} {value}' for key, value in active.items()) or 'none'}")
    print(printable(f"{output}: each row is an image as tested, then in {EPOCHS} epochs"))


def _sheet(columns: list[np.ndarray]) -> np.ndarray:
    """A volume shows its middle slice, and an unusual number of channels their mean."""
    tiles = np.stack(columns, 1)[:, :, columns[0].shape[1] // 2]
    tiles = tiles[..., ::-1] if tiles.shape[4] == 3 else tiles.mean(4, keepdims=True)
    low, high = min(tiles[:, 0].min(), 0), max(tiles[:, 0].max(), 1)
    tiles = np.rint(255 * ((tiles - low) / (high - low)).clip(0, 1)).astype(np.uint8)
    zoom = max(TILE_PIXELS // max(tiles.shape[2:4]), 1)
    tiles = tiles.repeat(zoom, 2).repeat(zoom, 3)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (GAP, GAP), (GAP, GAP), (0, 0)], constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in tiles])
