"""Plots. They hold no class or file names, which a font might lack or parse as markup."""

import io
import itertools
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cudacnn.report.pictures import data_uri
from cudacnn.runs.history import Row

INK, FAINT = "#59636e", "#e4e8ec"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.usetex": False,
    "svg.hashsalt": "cudacnn",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "legend.frameon": False,
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}
LINES = {
    "train_": ("training", "#8c959f"),
    "val_": ("validation", "#1f6feb"),
    "val_vote_": ("validation, voted", "#1a7f37"),
    "": (None, "#8250df"),
}
MAX_CELLS = 250  # along a side; any more would be thinner than a pixel or two


@matplotlib.rc_context(STYLE)
def curves(histories: list[list[Row]], chosen_epoch: int) -> str:
    """A line for each history: one run's, or each fold's."""
    last_epoch = max(map(len, histories))
    figure = Figure((11, 2.9))
    figure.subplots_adjust(0.05, 0.16, 0.99, 0.9, wspace=0.22)
    titles = {"accuracy": "Accuracy", "loss": "Loss", "lr": "Learning rate at the epoch's end"}
    for axes, (figure_name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for history, (prefix, (label, colour)) in itertools.product(histories, LINES.items()):
            label = label if history is histories[0] else None
            key = prefix + figure_name
            if points := [(row["epoch"], row[key]) for row in history if key in row]:
                marker = "o" if len(points) * len(histories) <= 30 or len(points) == 1 else ""
                axes.plot(*np.transpose(points), marker=marker, ms=3.5, color=colour, label=label)
        axes.axvline(chosen_epoch, color=INK, linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="epoch", xlim=(0.5, last_epoch + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.grid(axis="y", color=FAINT)
    figure.axes[0].yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    figure.axes[0].legend()
    return _svg(figure)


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
    return _svg(figure)


def _svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return data_uri("svg+xml", file.getvalue())
