"""Runs that version 0.1 trained on photos keep its crop and its white, which are no longer chosen.

That version made the checkpoints and their figures from `save_photos`. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import cudacnn
from tests import tiny

FIXTURES = Path(__file__).parent.parent / "fixtures/version1_photos"


def save_photos(kind):
    """So wide that they would be padded today."""
    images, labels = tiny.stripes(45, 1, (10, 26, 3))
    if kind != "8-bit":
        images = images * np.uint16(16 if kind == "hot-pixel" else 1)
    if kind == "hot-pixel":
        images[3, 3, 12] = 65535
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("photos", str(label)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"photos/{label}/{number}.png", image)
    config = {"data": {"path": "photos", "size": 8, "test": 0.2}, "network": tiny.NETWORK}
    train = {"epochs": 1, "batch_size": 8, "schedule": "constant"}
    Path("photos.yaml").write_text(json.dumps(config | {"train": train, "report": False}))


@pytest.mark.parametrize("kind", ["8-bit", "hot-pixel", "8-in-16-bits"])
def test_they_test_and_resume_as_they_did(cli, kind):
    save_photos(kind)
    shutil.copy(FIXTURES / f"{kind}.safetensors", "old.safetensors")
    losses = json.loads((FIXTURES / "losses.json").read_text())[kind]
    # The config's file does not name the fit, so it now says `auto`.
    cli("train", "photos.yaml", "train.epochs=2", "--resume", "old.safetensors", "--output", "run")
    for model, loss in zip(("old.safetensors", "run/last.safetensors"), losses, strict=True):
        assert json.loads(cli("test", model, "--json").stdout)["loss"] == pytest.approx(loss, 1e-4)


def test_a_model_trained_on_16_bit_files_of_8_bit_values_takes_such_files_as_they_are():
    images = tiny.stripes(9, 1, (10, 26, 3))[0]
    files = [cv2.imencode(".png", np.uint16(image[..., ::-1]))[1].tobytes() for image in images]
    model = cudacnn.load(FIXTURES / "8-in-16-bits.safetensors")
    answers, expected = map(model.predict, (files, images))
    assert answers == expected
    assert len({each.probability for each in answers}) == len(images)
