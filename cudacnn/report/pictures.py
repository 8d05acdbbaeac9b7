"""Images, heat maps and filters, as data URIs."""

import base64
from collections.abc import Mapping

import cv2
import numpy as np
from msgspec import Struct

from cudacnn.layers import Network

LONGEST_SIDE = 224
MAX_FILTERS = 64
DARK_BLUE = np.array([13, 84, 190]) / 255


class Filters(Struct, frozen=True):
    layer: str
    count: int
    shape: tuple[int, ...]  # of one filter: D x H x W x C
    pictures: list[str]


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def view_and_overlay(view: np.ndarray, heat: np.ndarray | None, is_8_bit: bool) -> list[np.ndarray]:
    """An image and, given a heat map, the map laid over it.

    A volume shows its hottest slice. Pixels of over 8 bits get their contrast stretched.
    """
    depth = int(heat.sum((1, 2)).argmax()) if heat is not None and heat.any() else len(view) // 2
    plane = _visible(view[depth])
    if not is_8_bit:
        plane = (plane - plane.min()) / (np.ptp(plane) or 1)
    if heat is None:
        return [plane]
    colours = cv2.applyColorMap(to_bytes(heat[depth]), cv2.COLORMAP_INFERNO)[..., ::-1] / 255
    return [plane, 0.35 * plane.mean(2, keepdims=True) + 0.65 * colours]


def shaded(shares: np.ndarray) -> str:
    """A picture of a matrix, from white at 0 to dark blue at 1."""
    return png_uri(1 + shares[..., None] * (DARK_BLUE - 1))


def first_filters(network: Network, arrays: Mapping[str, np.ndarray]) -> Filters | None:
    """The filters of the first layer with weights, unless their shape cannot be drawn."""
    first = next(each for each in network.parameters.values() if each.kind == "weight")
    layer = next(each for each in network.layers if each.name == first.layer)
    outputs, positions, inputs, taps = first.factors
    if positions > 1 or (taps == 1 and inputs != 3):
        return None
    is_dense = len(first.shape) == 2
    size = network.shapes[layer.inputs[0]][:3] if is_dense else (1, *first.shape[2:])[-3:]
    if np.prod(size) != taps:  # a recurrent layer's, which reads one row at a time
        return None
    bank = np.moveaxis(arrays[first.name].reshape(outputs, inputs, *size), 1, -1)
    planes = [_visible(each[size[0] // 2]) for each in bank[:MAX_FILTERS]]
    pictures = [png_uri(0.5 + 0.5 * plane / (np.abs(plane).max() or 1)) for plane in planes]
    return Filters(layer.name, outputs, bank.shape[1:], pictures)


def _visible(plane: np.ndarray) -> np.ndarray:
    return plane if plane.shape[2] == 3 else plane.mean(2, keepdims=True)


def to_bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(255 * values.clip(0, 1)).astype(np.uint8)


def png_uri(plane: np.ndarray) -> str:
    pixels = to_bytes(plane[..., ::-1])
    if (shrink := LONGEST_SIDE / max(pixels.shape[:2])) < 1:
        size = [max(round(shrink * length), 1) for length in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return data_uri("png", cv2.imencode(".png", pixels)[1].tobytes())
