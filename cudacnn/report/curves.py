"""A run's curves, as SVG."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from cudacnn.report.pictures import data_uri
from cudacnn.runs.history import Row

INK, FAINT = "#59636e", "#e4e8ec"
TITLES = {"accuracy": "Accuracy", "loss": "Loss", "lr": "Learning rate at the epoch's end"}
LINES = {
    "train_": ("training", "#8c959f"),
    "val_": ("validation", "#1f6feb"),
    "val_vote_": ("validation, voted", "#1a7f37"),
    "": ("", "#8250df"),
}
WIDTH, HEIGHT = 352, 278  # of each panel
LEFT, RIGHT, TOP, BOTTOM = 58, 340, 28, 234  # of its plot
MAX_MARKERS = 30


def curves(histories: list[list[Row]], chosen_epoch: int) -> str:
    """An SVG of accuracy, loss and learning rate, with a line for one run or for each fold."""
    drawn = ["".join(_panel(name, histories, chosen_epoch)) for name in TITLES]
    panels = "".join(f'<g transform="translate({i * WIDTH})">{p}</g>' for i, p in enumerate(drawn))
    width = len(TITLES) * WIDTH
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" '
        f'viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{INK}">'
        f"{panels}</svg>"
    )
    return data_uri("svg+xml", svg.encode())


def _panel(name: str, histories: list[list[Row]], chosen_epoch: int) -> Iterator[str]:
    lines = [
        (prefix, np.array(pairs, float))
        for history, prefix in itertools.product(histories, LINES)
        if (pairs := _points(history, prefix + name))
    ]
    yield f'<text x="{LEFT}" y="17" font-size="13" font-weight="bold">{TITLES[name]}</text>'
    if not lines:
        return
    values, epochs = np.concatenate([points[:, 1] for _, points in lines]), max(map(len, histories))
    margin = 0.05 * (np.ptp(values) or abs(values[0]) or 1)
    low, high = values.min() - margin, values.max() + margin

    def x(epoch: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * (epoch - 0.5) / epochs:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low):.1f}"

    for tick in ticks(max(low, 0), min(high, 1) if name == "accuracy" else high):
        text = f"{100 * tick:.4g}%" if name == "accuracy" else f"{tick:.4g}"
        yield f'<path d="M{LEFT} {y(tick)}H{RIGHT}" stroke="{FAINT}"/>'
        yield f'<text x="{LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{text}</text>'
    for tick in ticks(1, epochs, least_step=1):
        yield f'<text x="{x(tick)}" y="{BOTTOM + 17}" text-anchor="middle">{tick:.0f}</text>'
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 36}" text-anchor="middle">epoch</text>'
    yield f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="{INK}"/>'
    yield f'<path d="M{x(chosen_epoch)} {TOP}V{BOTTOM}" stroke="{INK}" stroke-dasharray="1 3"/>'
    for prefix, points in lines:
        colour, path = LINES[prefix][1], " ".join(f"{x(e)},{y(v)}" for e, v in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        if len(points) * len(histories) <= MAX_MARKERS or len(points) == 1:
            yield from (
                f'<circle cx="{x(e)}" cy="{y(v)}" r="3" fill="{colour}"/>' for e, v in points
            )
    if name == "accuracy":
        for row, prefix in enumerate(reversed(dict(lines))):
            (label, colour), at = LINES[prefix], BOTTOM - 10 - 16 * row
            place = f'x="{RIGHT - 4}" y="{at}" text-anchor="end"'
            yield f'<text {place} fill="{colour}" font-weight="bold">{label}</text>'


def _points(history: list[Row], key: str) -> list[tuple[float, float]]:
    return [(row["epoch"], row[key]) for row in history if math.isfinite(row.get(key, math.nan))]


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Up to about seven round numbers in that range."""
    rough = max((high - low) / 7, least_step, 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(multiple * power for multiple in (1, 2, 5, 10) if multiple * power >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
