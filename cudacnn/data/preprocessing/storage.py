"""Chooses the layout in which a set's images are stored, and stores arrays in it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from cudacnn.data.dataset import Fit, Layout
from cudacnn.data.pixels import automatic_fit, check_channels, to_layout
from cudacnn.data.preprocessing.levels import (
    DIM_PEAK,
    Storage,
    choose_storage,
    declared_white,
    eight_bit_storage,
    robust_range,
    white_for,
)
from cudacnn.data.samples import escape_non_utf8
from cudacnn.errors import InputError

FIRST_FEW = 16  # images, which show most sets not to be dim
# What is known of a readable photo before the set's layout is chosen.
RECORD = np.dtype(
    [
        ("stamp", "u8"),  # changes with the file
        ("digest", "u8"),
        ("size", "u4", 2),  # the height and width before resizing
        ("channels", "u4"),
        ("dtype", "S4"),
        ("white", "f8"),  # as declared, or 0
        ("extremes", "f8", 2),
        ("usual", "f8", 2),  # without hot pixels
    ]
)


class Request(Struct, frozen=True):
    """What is asked of the layout. The images settle the rest."""

    size: tuple[int, int] | None
    fit: Fit | Literal["auto"]
    channels: int | None
    layout: Layout | None = None  # a trained model's, which leaves nothing open

    @staticmethod
    def exactly(layout: Layout) -> "Request":
        return Request(layout.shape[1:3], layout.fit, layout.shape[3], layout)

    def fit_for(self, sizes: np.ndarray) -> Fit:
        if self.fit != "auto":
            return self.fit
        return automatic_fit(sizes, self.size) if self.size else "crop"


def store_arrays(images: np.ndarray, request: Request) -> tuple[np.ndarray, Layout]:
    """Chooses a layout for N x D x H x W x C, and converts the images to it."""
    if layout := request.layout:
        return to_layout(images, layout, white_for(layout, images)), layout
    _, depth, height, width, channels = images.shape
    white = declared_white(images)
    if white is None:
        rows = images.reshape(len(images), -1)
        lows, highs = rows.min(1).astype(float), rows.max(1).astype(float)
        extremes, dimmest = (float(lows.min()), float(highs.max())), np.maximum(-lows, highs).min()
        storage = choose_storage(images.dtype, extremes, robust_range(images), float(dimmest))
    else:
        is_dim = images[:FIRST_FEW].max() * (255 / white) < DIM_PEAK
        storage = eight_bit_storage(float(images.max()) * 255 / white if is_dim else 255)
    size = request.size or (height, width)
    layout = Layout(
        shape=(depth, size[0], size[1], request.channels or channels),
        fit=request.fit_for(np.array([[height, width]])),
        **storage,
    )
    return to_layout(images, layout, white), layout


def layout_of_photos(
    records: np.ndarray, paths: Sequence[str], request: Request
) -> tuple[Layout, float]:
    """Chooses a layout for the photos, and a `Target.deep_white` for their 16-bit files."""
    whites, deep_white = records["white"].copy(), 0
    floats = np.char.find(records["dtype"], b"f") >= 0
    deep = (whites == 0) & np.char.endswith(records["dtype"], b"u2")
    if deep.any() and (floats.any() or np.mean(whites > 0) > 0.5):
        # A few 16-bit files among other kinds are no evidence of 12-bit data.
        whites[deep] = deep_white = 65535
    if len(undeclared := records[floats if floats.any() else whites == 0]):
        dtype = np.result_type(*map(np.dtype, set(undeclared["dtype"].tolist())))
        extremes, usual = (
            (float(undeclared[key].min()), float(undeclared[key].max()))
            for key in ("extremes", "usual")
        )
        dimmest = float(np.abs(undeclared["usual"]).max(1).min())
        storage = choose_storage(dtype, extremes, usual, dimmest)
    elif (white := float(whites.max())) > 255:
        storage = Storage(dtype="uint16", full_scale=white, value_range=(0.0, white), dimmest=None)
    else:
        storage = eight_bit_storage(float(np.max(records["extremes"][:, 1] * 255 / whites)))
    height, width = request.size or records["size"][0].tolist()
    shape = 1, height, width, _channels(records, paths, request)
    layout = Layout(shape=shape, fit=request.fit_for(records["size"]), **storage)
    if layout.black is None and whites.any():
        first, second = (
            escape_non_utf8(paths[int(at)]) for at in (whites.argmax(), whites.argmin())
        )
        raise InputError(f"{first} and {second} have pixels in different units; save them alike")
    return layout, deep_white


def _channels(records: np.ndarray, paths: Sequence[str], request: Request) -> int:
    counts, examples = np.unique(records["channels"], return_index=True)
    wanted = request.channels or int(counts[-1])
    for count, example in zip(counts.tolist(), examples, strict=True):
        try:
            check_channels(count, wanted)
        except InputError as error:
            most = f"{escape_non_utf8(paths[examples[-1]])} has {wanted}"
            hint = "data.channels=null keeps every band" if request.channels else most
            raise InputError(f"{escape_non_utf8(paths[example])}: {error}; {hint}") from None
    return wanted
