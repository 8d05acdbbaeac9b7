"""An output path may replace the command's own earlier result, but never a user's file."""

from pathlib import Path

import cv2
import pytest

from cudacnn.cli.preview import SUFFIXES
from tests import tiny


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_preview_replaces_only_a_preview(cli, config, suffix):
    sheet = Path(f"sheet{suffix}")
    for _ in range(2):
        cli("preview", config, "--output", sheet)
    assert cv2.imread(str(sheet)).shape[2] == 3
    cv2.imwrite(str(sheet), tiny.stripes(1, 0)[0][0])
    photo = sheet.read_bytes()
    assert "is not a preview" in cli("preview", config, "--output", sheet, status=2).stderr
    assert sheet.read_bytes() == photo


@pytest.mark.parametrize("words", ["export unbroken mine.onnx", "test unbroken --csv mine.csv"])
def test_export_and_test_replace_only_their_own_files(cli, unbroken, words):
    output = Path(words.split()[-1])
    output.write_text("mine")
    cli(*words.split(), status=2)
    assert output.read_text() == "mine"
    output.unlink()
    for _ in range(2):
        cli(*words.split())
