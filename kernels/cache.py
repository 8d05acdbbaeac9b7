"""The one folder where compiled kernels, downloads and decoded images are kept between runs."""

import os
from pathlib import Path


def cache_root() -> Path:
    import platformdirs

    return Path(os.environ.get("CUDACNN_CACHE") or platformdirs.user_cache_dir("cudacnn"))
