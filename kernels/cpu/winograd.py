"""Winograd's F(4x4, 3x3): a tile of 16 outputs takes 36 products rather than 144.

Each transform is itself one matrix product, over the places of a tile, so BLAS does all the work.
"""

import numpy as np

from cudacnn.kernels.cpu import windows
from cudacnn.kernels.cpu.windows import Shape
from cudacnn.kernels.ops import Window

TILE = 4
TILES_A_PRODUCT = 256  # fewer do not repay transforming the weights
FEWEST_CHANNELS = 48  # nor do these the tiles


def _evaluation(terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at five small points and at infinity."""
    return np.vstack([np.vander([0, 1, -1, 2, -0.5], terms, increasing=True), np.eye(terms)[-1]])


# Correlation is the transpose of multiplying polynomials, which is done by their values.
FILTERS, OUTPUTS, INPUTS = (
    np.kron(matrix, matrix)
    for matrix in (_evaluation(3), _evaluation(TILE), np.linalg.inv(_evaluation(TILE + 2)).T)
)


def pays(window: Window, inputs: int, y: Shape) -> bool:
    plain = (window.size, window.stride, window.dilation) == ((1, 3, 3), (1, 1, 1), (1, 1, 1))
    flat = y[1] == 1 and window.padding[0] == 0 and max(window.padding) <= 2
    tiles = _tiles(y)[2] * _tiles(y)[3]
    large = min(inputs, y[4]) >= FEWEST_CHANNELS and y[0] * tiles >= TILES_A_PRODUCT
    return plain and flat and large and 2 * tiles * len(INPUTS) < 9 * y[2] * y[3]


def correlate(x: np.ndarray, weights: np.ndarray, padding: Shape, shape: Shape) -> np.ndarray:
    filters = _transform(FILTERS, weights.reshape(9, x.shape[4], shape[4]))
    y = np.empty(shape, x.dtype)
    _, _, rows, columns = _tiles(shape)
    for images in _runs(shape):
        products = _transform(INPUTS, _cut(x[images], TILE + 2, padding, shape)) @ filters
        tiles = _transform(OUTPUTS.T, products).reshape(TILE, TILE, -1, rows, columns, shape[4])
        whole = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(
            -1, 1, rows * TILE, columns * TILE, shape[4]
        )
        y[images] = whole[:, :, : shape[2], : shape[3]]
    return y


def input_gradient(dy: np.ndarray, weights: np.ndarray, padding: Shape, shape: Shape) -> np.ndarray:
    return correlate(
        dy, weights[0, ::-1].swapaxes(1, 2), (0, 2 - padding[1], 2 - padding[2]), shape
    )


def weight_gradient(x: np.ndarray, dy: np.ndarray, padding: Shape) -> np.ndarray:
    total = np.zeros((len(INPUTS), x.shape[4], dy.shape[4]), x.dtype)
    for images in _runs(dy.shape):
        inputs = _transform(INPUTS, _cut(x[images], TILE + 2, padding, dy.shape))
        total += inputs.swapaxes(1, 2) @ _transform(
            OUTPUTS, _cut(dy[images], TILE, (0, 0, 0), dy.shape)
        )
    return _transform(FILTERS.T, total)


def _tiles(y: Shape) -> Shape:
    return y[0], 1, -(-y[2] // TILE), -(-y[3] // TILE)


def _runs(y: Shape) -> list[slice]:
    return windows.image_runs(y[0], -(-TILES_A_PRODUCT // (_tiles(y)[2] * _tiles(y)[3])))


def _cut(maps: np.ndarray, side: int, padding: Shape, y: Shape) -> np.ndarray:
    """Places in a tile x tiles x channels."""
    window = Window((1, side, side), (1, TILE, TILE), (0, padding[1], padding[2]))
    tiles = windows.patches(windows.pad(maps, window, _tiles(y)), window, _tiles(y))
    return np.moveaxis(tiles, (5, 6), (0, 1)).reshape(side * side, -1, maps.shape[4])


def _transform(matrix: np.ndarray, places: np.ndarray) -> np.ndarray:
    flat = matrix.astype(places.dtype) @ places.reshape(len(places), -1)
    return flat.reshape(-1, *places.shape[1:])
