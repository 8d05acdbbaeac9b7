"""What the results were measured on. It needs only the CUDA back end's own dependencies."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator
from typing import get_args

from benchmarks.acceptance.runner import ROOT, Figures


def describe() -> Iterator[Figures]:
    versions = {
        _normalised(each.name): each.version
        for each in importlib.metadata.distributions()
        if each.name
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = [_normalised(re.split(r"[^\w.-]", line)[0]) for line in project["dependencies"]]
    shown = re.compile(r"cupy.*|nvidia-cuda-nvrtc.*|nvidia-cudnn-cu\d+|torch")
    yield {
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "packages": ", ".join(f"{k} {v}" for k, v in versions.items() if shown.fullmatch(k)),
        "missing": ", ".join(name for name in wanted if name not in versions) or None,
    }

    from cudacnn.kernels.cuda import choose_tier, open_cuda
    from cudacnn.kernels.cuda.launch import Tier
    from cudacnn.kernels.cuda.runtime.libcuda import driver_major

    card = open_cuda(0, "fp32").driver.card
    tiers = {
        choose_tier(card.capability, precision, hopper)
        for precision in ("fp32", "fp16", "bf16")
        for hopper in (False, True)
    }
    yield {
        "card": card.name,
        "driver": _driver_version() or f"for CUDA {driver_major()}",
        "tiers": [tier for tier in get_args(Tier) if tier in tiers],
    }


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.partition("\n")[0]
