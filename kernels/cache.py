"""The one folder where compiled kernels, downloads and decoded images are kept between runs."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

DIGEST_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    import platformdirs

    return Path(os.environ.get("CUDACNN_CACHE") or platformdirs.user_cache_dir("cudacnn"))


def cached_code(folder: str, name: str, build: Callable[[], bytes]) -> bytes:
    """An entry appears whole or not at all. It starts with its digest, so damage is noticed."""
    path = cache_root() / folder / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
            return entry[DIGEST_BYTES:]
    code = build()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code
