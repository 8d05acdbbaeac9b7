import io

import cv2
import numpy as np
import pytest
from PIL import Image

from cudacnn.data.decode import decode
from cudacnn.data.preprocessing.preparation import prepare
from tests.data.decode.pictures import RGB, decoded, layout


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {}), ("L", {"progressive": True}), ("CMYK", {})]
)
def test_prediction_reduces_them_and_sees_almost_the_same(mode, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = Image.fromarray(cv2.resize(RGB, (2403, 1701))).convert(mode)
    large.save(file := io.BytesIO(), "jpeg", exif=exif, quality=95, **options)
    whole, channels = decoded(file.getvalue()), 1 if mode == "L" else 3
    for side, shape in (64, (301, 213)), (128, (601, 426)), (300, (2403, 1701)):
        assert decode(file.getvalue(), lambda photo: photo.pixels.shape, side) == (*shape, channels)
    exact, quick = (prepare(each, layout(64, 64)) for each in (whole, file.getvalue()))
    assert np.abs(exact.astype(int) - quick).max() <= 2
