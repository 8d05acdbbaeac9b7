"""Which value is white: in a training set, and in an image that is given to a trained model.

A set's values choose its white once, and the model stores that rule. A single image's values never
choose it, but for `Layout.white_by_peak`. At most they show that the image is in other units, and
it is refused.
"""

from typing import TypedDict

import numpy as np

from cudacnn.data.dataset import Layout, StoredType
from cudacnn.errors import InputError

USUAL_WHITES = (255.0, 4095.0, 65535.0)
UNIT_FLOAT_PEAK = 16  # standardised floats stay below this, and floats that count to 255 do not
OVERSHOOT = 0.25  # how far resampling may take floats past black or white
HEADROOM = 4  # a model takes values this many times past the range that it was trained on
DIMMER = {"integers": 8, "floats": 100}  # and images this many times dimmer than any that it saw
DIM_PEAK = 255 / (HEADROOM + 1)  # an 8-bit set that stays below this has its range recorded
# An image that would be scaled by one of these whites, but stays so low, must have another white.
LOWER_WHITES = {65535.0: 4095, 1.0: 1.001 / 255}

Range = tuple[float, float]


class Storage(TypedDict):
    """The fields of a Layout that describe its values."""

    dtype: StoredType
    full_scale: float
    value_range: Range | None
    dimmest: float | None


def declared_white(pixels: np.ndarray, white: float | None = None) -> float | None:
    """`white`, or else the level that the pixels' type leaves no doubt about."""
    return white or {"?": 1, "B": 255}.get(pixels.dtype.char)


def robust_range(images: np.ndarray) -> Range:
    """The lowest and highest values in N x ... x C, without each image's few hot or dead pixels."""
    rows = images.reshape(len(images), -1)
    pixels = rows.shape[1] // images.shape[-1]
    outliers = images.shape[-1] * min(pixels // 16, 4 + pixels // 10_000)
    ends = []
    for sign, extremes, rank in (-1, rows.min(1), outliers), (1, rows.max(1), -1 - outliers):
        bounds, best = sign * extremes.astype(float), -np.inf
        for row in np.argsort(-bounds):
            if bounds[row] <= best:
                break
            best = max(best, sign * float(np.partition(rows[row], rank)[rank]))
        ends.append(sign * best)
    return ends[0], ends[1]


def choose_storage(dtype: np.dtype, extremes: Range, usual: Range, dimmest: float) -> Storage:
    """The narrowest type that holds a set's `extremes`, with a white for its `usual` values."""
    peak = max(-usual[0], usual[1])
    white = _usual_white(peak)
    if dtype.kind == "f" and peak <= UNIT_FLOAT_PEAK:
        white = 1.0
    if dtype.kind == "f" or extremes[0] < 0 or extremes[1] > 65535:
        return Storage(dtype="float32", full_scale=white, value_range=usual, dimmest=dimmest)
    if extremes[1] > 255:
        return Storage(dtype="uint16", full_scale=white, value_range=usual, dimmest=dimmest)
    if _is_16_bit(dtype):
        return Storage(dtype="uint8", full_scale=white, value_range=usual, dimmest=None)
    return eight_bit_storage(extremes[1])


def eight_bit_storage(peak: float) -> Storage:
    value_range = (0.0, peak) if 0 < peak < DIM_PEAK else None
    return Storage(dtype="uint8", full_scale=255.0, value_range=value_range, dimmest=None)


def white_for(layout: Layout, images: np.ndarray, declared: float | None = None) -> float | None:
    """The white of new images, N x ... x C, or None if they are in the model's units already.

    Refuses images that are far outside the range that the model was trained on.
    """
    white = declared = declared_white(images, declared)
    if layout.white_by_peak and layout.full_scale <= 255 and _is_16_bit(images.dtype):
        by_peak = _usual_white(float(images.max()))
        white = declared = by_peak if by_peak == 255 else white or by_peak
    if layout.value_range is None and min(white or 0, layout.full_scale) > 255:
        white = None  # without a range, it trained on deep files as they were, declared or not
    if white is None:
        white = _undeclared_white(layout, images)
    if white and layout.black is None:
        raise InputError(
            f"the model was trained on {_trained_on(layout)}, which pixels from 0 to {white:g} "
            "cannot be converted to; give it values prepared as its training images were"
        )
    if layout.value_range or not declared:
        _require_familiar(layout, images, white, is_declared=bool(declared))
    return white


def _usual_white(peak: float) -> float:
    return next((white for white in USUAL_WHITES if peak <= white), peak)


def _require_familiar(
    layout: Layout, images: np.ndarray, white: float | None, is_declared: bool
) -> None:
    low, high = robust_range(images)
    pixels = f"the pixels are {images.dtype.name} from {low:.5g} to {high:.5g}"
    # A blank image looks the same in any units.
    peak = max(-low, high) if low < high and not is_declared else np.inf
    if white and peak <= LOWER_WHITES.get(white, 0):
        raise InputError(
            f"{pixels}, which is almost black and far from what the model was trained on; "
            f"scale them so that white is {white:g}, or save them with 8 bits"
        )
    kind = "floats" if images.dtype.kind == "f" else "integers"
    is_dim = not white and peak * DIMMER[kind] < (layout.dimmest or 0)
    if white:
        black = layout.black or 0
        low, high = (black + end * (layout.full_scale - black) / white for end in (low, high))
    widest = _accepted_range(layout) if layout.dtype == "float32" else (0, layout.full_scale)
    lowest, highest = layout.value_range or widest
    margin = HEADROOM * (highest - lowest) or np.inf
    if is_dim or low < lowest - margin or high > highest + margin:
        raise InputError(
            f"{pixels}, which is far from what the model was trained on: values from "
            f"{lowest:.5g} to {highest:.5g}; prepare them as its training images were"
        )


def _undeclared_white(layout: Layout, images: np.ndarray) -> float | None:
    stores_floats = layout.dtype == "float32"
    if _is_16_bit(images.dtype):
        trained_on_such = layout.full_scale > 255 or (layout.value_range and not stores_floats)
        if not trained_on_such:
            return 65535
        if layout.dtype != "uint8":
            return None
    low, high = robust_range(images)
    is_float = images.dtype.kind == "f"
    if is_float and not stores_floats and -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
        return 1
    lowest, highest = _accepted_range(layout)
    in_range = lowest <= low and high <= highest
    if in_range and is_float and layout.full_scale > 1:
        # Fractions may be unit floats, a little out of range or in want of scaling.
        could_be_unit = not stores_floats or max(-low, high) <= 1 + OVERSHOOT
        in_range = not could_be_unit or np.array_equal(images, images.round())
    if not in_range:
        also = "" if layout.black is None else ", or 8-bit pixels"
        also += "" if stores_floats else ", or floats from 0 to 1"
        raise InputError(
            f"the pixels are {images.dtype.name} from {low:.4g} to {high:.4g}, but the model was "
            f"trained on {_trained_on(layout)}; give it those{also}"
        )
    return None


def _accepted_range(layout: Layout) -> Range:
    if layout.dtype != "float32":
        return 0, np.iinfo(layout.dtype).max
    if layout.value_range is None:
        return -UNIT_FLOAT_PEAK * layout.full_scale, UNIT_FLOAT_PEAK * layout.full_scale
    if layout.black is None:
        low, high = layout.value_range
        return low - HEADROOM * (high - low), high + HEADROOM * (high - low)
    span = layout.full_scale - layout.black
    return layout.black - OVERSHOOT * span, layout.black + HEADROOM * span


def _trained_on(layout: Layout) -> str:
    if layout.black is not None:
        kind = "values" if layout.dtype == "float32" else "whole numbers"
        return f"{kind} from {layout.black:g} to {layout.full_scale:g}"
    if layout.value_range is None:
        return f"values outside 0 to {layout.full_scale:g}"
    return "values from {:.4g} to {:.4g}".format(*layout.value_range)


def _is_16_bit(dtype: np.dtype) -> bool:
    return dtype.kind == "u" and dtype.itemsize == 2
