import base64
from xml.etree import ElementTree

import pytest

from cudacnn.report.curves import BOTTOM, LEFT, RIGHT, TOP, curves, ticks


@pytest.mark.parametrize("low, high, least, expected", [
    (0.83, 1, 0, [0.85, 0.9, 0.95, 1]),
    (0, 3.1e-4, 0, [0, 5e-5, 1e-4, 1.5e-4, 2e-4, 2.5e-4, 3e-4]),
    (1, 1, 1, [1]),
    (1, 60, 1, [10, 20, 30, 40, 50, 60]),
])  # fmt: skip
def test_ticks_are_round(low, high, least, expected):
    assert ticks(low, high, least) == pytest.approx(expected)


@pytest.mark.parametrize("losses", [[2.0], [0.0, 0.0], [3.0, 1.0, 0.5], [1e30, float("inf"), 1.0]])
def test_each_point_lies_in_its_plot_and_a_larger_value_is_higher(losses):
    history = [
        {"epoch": epoch, "train_loss": loss, "train_accuracy": 1.0, "lr": 0.1}
        for epoch, loss in enumerate(losses, 1)
    ]
    svg = ElementTree.fromstring(base64.b64decode(curves([history], 1).partition(",")[2]))
    for panel in svg:
        for point in panel.findall("{*}circle"):
            assert LEFT < float(point.get("cx")) < RIGHT and TOP < float(point.get("cy")) < BOTTOM
    depths = [float(point.get("cy")) for point in svg[1].findall("{*}circle")]
    assert len(set(depths)) == len(set(losses) - {float("inf")}) and depths == sorted(depths)
