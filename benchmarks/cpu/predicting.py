"""Predicting from images in memory. Ours start as bytes, and the peers' as floats."""

import contextlib
import io
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

import cudacnn
from benchmarks.cpu.measuring import Rows, in_new_process, median_seconds, milliseconds
from cudacnn.export.model import INPUT
from cudacnn.export.runtime import open_session

NETWORKS = (
    "resnet18", "resnet50", "convnext_tiny", "dinov2_small",
    "efficientnet_b0", "mobilenetv3_large", "mobilenetv3_small",
)  # fmt: skip
BATCHES, SIDE = (1, 8), 224


def _images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)


def trained_briefly(network: str, folder: Path) -> Path:
    config = {
        "data": {"validation": 0},
        "network": network,
        "train": {"epochs": 1, "batch_size": 2, "lr": 1e-6},
    }
    with contextlib.redirect_stderr(io.StringIO()):
        return cudacnn.train(config, images=_images(2), labels=[0, 1], output=folder, device="cpu")


def _ours(network: str, folder: Path) -> list[float]:
    classifier = cudacnn.load(trained_briefly(network, folder / "run"), "cpu")
    classifier.export(folder / "model.onnx")
    [model] = classifier.models

    def seconds(batch: int) -> float:
        model.batch_size, images = batch, _images(batch)[:, None]
        return median_seconds(partial(model.vote_totals, images, np.arange(batch), quiet=True))

    return [seconds(batch) for batch in BATCHES]


def _peers(network: str, exported: Path) -> list[tuple[float, float]]:
    """ONNX Runtime on our export, and PyTorch."""
    import torch

    from benchmarks.torch_networks import BY_RECIPE

    batches = [np.ascontiguousarray(_images(n).transpose(0, 3, 1, 2) / 255, "f") for n in BATCHES]
    session = open_session(exported.read_bytes())
    onnx = [median_seconds(partial(session.run, None, {INPUT: batch})) for batch in batches]
    del session  # its threads spin while they wait

    def in_pytorch(batch: np.ndarray, layout: torch.memory_format) -> float:
        model = BY_RECIPE[network]().eval().to(memory_format=layout)
        with torch.inference_mode():
            return median_seconds(partial(model, torch.tensor(batch).to(memory_format=layout)))

    layouts = torch.contiguous_format, torch.channels_last
    pytorch = [min(in_pytorch(batch, layout) for layout in layouts) for batch in batches]
    return list(zip(onnx, pytorch, strict=True))


def table(only: Collection[str]) -> Rows:
    yield (
        "Predicting with",
        "Batch",
        "cudacnn, ms",
        "ONNX Runtime, ms",
        "Speed",
        "PyTorch, ms",
        "Speed",
    )
    for network in (name for name in NETWORKS if name in (only or NETWORKS)):
        with tempfile.TemporaryDirectory() as folder:
            ours = in_new_process(_ours, network, Path(folder))
            peers = in_new_process(_peers, network, Path(folder, "model.onnx"))
        for batch, own, theirs in zip(BATCHES, ours, peers, strict=True):
            cells = (cell for each in theirs for cell in (milliseconds(each), f"{each / own:.2f}"))
            yield f"`{network}`", batch, milliseconds(own), *cells
