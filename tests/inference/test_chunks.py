from types import SimpleNamespace

import numpy as np
import pytest

from cudacnn.data import Preprocessing
from cudacnn.inference import chunks
from cudacnn.inference.pieces import prepare_piece


def model_of(side):
    layout = {"shape": (1, side, side, 3), "dtype": "uint8", "full_scale": 255.0, "fit": "crop"}
    stored = Preprocessing(**layout, mean=(0.5,) * 3, std=(0.25,) * 3)
    return SimpleNamespace(preprocessing=stored, batch_size=7, classes="ab")


@pytest.mark.parametrize("bad", [(), (0, 4, 22), (3, 4, 5, 6), range(7, 14), range(23)])
def test_images_keep_their_order_whichever_of_them_fail(bad, monkeypatch):
    monkeypatch.setattr(chunks, "_sizes", lambda *arguments: (7, 3))
    images = list(np.random.default_rng(0).integers(0, 256, (23, 8, 8, 3), np.uint8))
    given = [np.zeros((0, at)) if at in bad else image for at, image in enumerate(images)]
    models, failures = [model_of(8), model_of(4), model_of(8)], []
    found = list(chunks.prepared_chunks(models, given, failures))

    assert all(str(each).endswith(f"(0, {at})") for at, each in zip(bad, failures, strict=True))
    good = [image for at, image in enumerate(images) if at not in bad]
    assert sum(len(chunk.paths) for chunk in found) == len(good)
    pixels, statistics, _ = prepare_piece(good, [model.preprocessing for model in models])
    for at, expected in enumerate(zip(pixels, statistics, strict=True)):
        assert np.array_equal(np.concatenate([each.pixels[at] for each in found]), expected[0])
        assert np.array_equal(np.concatenate([each.statistics[at] for each in found]), expected[1])
