"""The confusion matrix of many classes, as a picture. It holds no class names."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cudacnn.report.curves import INK
from cudacnn.report.pictures import data_uri

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.usetex": False,
    "svg.hashsalt": "cudacnn",
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}
MAX_CELLS = 250  # along a side; any more would be thinner than a pixel or two


@matplotlib.rc_context(STYLE)
def confusion(cells: np.ndarray, shares: np.ndarray, classes: int) -> str:
    """From a sparse matrix: `cells` is 2 x N labels and predictions, `shares` their values.

    With more than MAX_CELLS classes, a pixel shows the largest share in its block of cells.
    """
    side = math.ceil(classes / MAX_CELLS)
    blocks = np.zeros((math.ceil(classes / side),) * 2)
    np.maximum.at(blocks, tuple(cells // side), shares)
    figure = Figure((6, 5.1), layout="constrained")
    axes, end = figure.subplots(), len(blocks) * side - 0.5
    image = axes.imshow(
        blocks, "Blues", PowerNorm(0.5, 0, 1), interpolation="none", extent=(-0.5, end, end, -0.5)
    )
    axes.set(xlabel="number of the predicted class", ylabel="number of the true class")
    axes.locator_params(integer=True)
    figure.colorbar(image, format=PercentFormatter(1), shrink=0.7, label="of the true class")
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return data_uri("svg+xml", file.getvalue())
