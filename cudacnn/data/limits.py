"""Limits on the size of the data. Each limit is well above real use."""

import os
from pathlib import Path

from cudacnn.errors import InputError

MAX_PIXELS = 120_000_000  # of one photo
MAX_UNRESIZED_PIXELS = 2048 * 2048  # of a photo that is to be trained on as it is stored
MAX_SIDE = 8192  # of `data.size`
MAX_FILE_BYTES = 2**30  # of one photo or table
MAX_ARRAY_BYTES = 2**36
MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
MAX_EXPANSION = 200  # the largest ratio of unpacked to compressed size
EXPANSION_CHECK_BYTES = 2**28  # data that unpacks to less may have any ratio

# OpenCV checks this against a photo's header, but reads the variable only when first imported.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))


def check_claim(path: Path, claimed_bytes: int) -> None:
    """Refuses a size that a header declares, before anything is unpacked or allocated."""
    claim = f"{path} claims to hold {claimed_bytes:,} bytes"
    if claimed_bytes > MAX_ARRAY_BYTES:
        raise InputError(f"{claim}; the limit is {MAX_ARRAY_BYTES:,}")
    actual = path.stat().st_size
    if claimed_bytes > max(EXPANSION_CHECK_BYTES, MAX_EXPANSION * actual):
        raise InputError(
            f"{claim} in {actual:,}, past the limit of {MAX_EXPANSION} to 1; "
            "if the file is sound, save it uncompressed"
        )
