from pathlib import Path

import cv2
import numpy as np

import cudacnn
from tests import tiny

MODEL = Path(__file__).parents[2] / "fixtures/version1_photos/8-in-16-bits.safetensors"


def test_a_model_trained_on_16_bit_files_of_8_bit_values_takes_such_files_as_they_are():
    images = tiny.stripes(9, 1, (10, 26, 3))[0]
    files = [cv2.imencode(".png", np.uint16(image[..., ::-1]))[1].tobytes() for image in images]
    answers, expected = map(cudacnn.load(MODEL).predict, (files, images))
    assert answers == expected
    assert len({each.probability for each in answers}) == len(images)
