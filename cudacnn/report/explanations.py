"""Pictures for `predict --explain`: each image beside the heat map of its predicted class."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from cudacnn.errors import InputError
from cudacnn.inference.chunks import Chunk
from cudacnn.inference.model import Model
from cudacnn.report.pictures import to_bytes, view_and_overlay
from cudacnn.system.files import replace_file, require_replaceable

MARK = "cudacnn heat map"  # in each file's metadata, so that only such files are ever replaced
SHORTEST_SIDE = 224  # smaller images are enlarged by a whole factor
LONGEST_NAME = 50  # characters, so that the file's name is within 255 bytes in any script


class Explanations:
    """Writes the pictures. `names` gives each image's path from the folder that it was found in."""

    def __init__(self, models: Sequence[Model], folder: Path, names: Mapping[str, Path]) -> None:
        first = models[0]
        # Heat maps can be averaged only over models that see the same part of the image.
        self._models = {
            index: model
            for index, model in enumerate(models)
            if _field_of_view(model) == _field_of_view(first) and model.activation_map.layers
        }
        if 0 not in self._models:
            problem = "no layer of its network keeps the image's layout"
            raise InputError(f"--explain cannot draw for {first.checkpoint.path}: {problem}")
        self._files = _file_names(folder, names)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        for file in self._files.values():
            require_replaceable(file, MARK.encode(), "a heat map")

    def write(self, chunk: Chunk, labels: Sequence[str]) -> list[Path]:
        by_model = [
            model.heat_maps(chunk.pixels[index], [*map(model.classes.index, labels)])
            for index, model in self._models.items()
        ]
        heats = (np.mean(each, 0) for each in zip(*by_model, strict=True))
        return [*map(self._write, map(str, chunk.paths), chunk.pixels[0], heats)]

    def _write(self, path: str, stored: np.ndarray, heat: np.ndarray) -> Path:
        first = self._models[0]
        heat /= max(heat.max(), 1e-30)
        planes = view_and_overlay(first.view(stored), heat, first.preprocessing.dtype == "uint8")
        pixels = to_bytes(np.hstack(np.broadcast_arrays(*planes)))
        zoom = max(SHORTEST_SIDE // len(pixels), 1)
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Software", MARK)
        picture = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
        picture.save(encoded := io.BytesIO(), "png", pnginfo=metadata, compress_level=1)
        replace_file(self._files[path], encoded.getvalue())
        return self._files[path]


def _field_of_view(model: Model) -> tuple[object, ...]:
    return model.preprocessing.shape[:3], model.preprocessing.fit, tuple(model.transform.grid)


def _file_names(folder: Path, names: Mapping[str, Path]) -> dict[str, Path]:
    """Names each picture: cats/a.jpg becomes cats-a.png, and the next of that name cats-a-2.png."""
    files, taken = {}, set()
    for path, name in names.items():
        unique = stem = "-".join(name.with_suffix("").parts)[-LONGEST_NAME:]
        number = 1
        while unique.casefold() in taken:
            number += 1
            unique = f"{stem}-{number}"
        taken.add(unique.casefold())
        files[path] = folder / f"{unique}.png"
    return files
