"""Each backbone in `finetune` on 20 photos a class, and its speed of predicting beside timm's.

    python -m benchmarks.finetune.backbones PHOTOS [--seeds 0 1 2] [--backbones NAME ...]

Both predict from decoded images in memory, on the CPU, in batches of 32 at the model's size.
"""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.finetune.tasks import FEW, divide_photos, warm_up_task
from benchmarks.finetune.trainers import Cudacnn
from cudacnn.config.hub import BACKBONES
from cudacnn.inference.model import Model
from cudacnn.system.console import say, table

BATCH, REPEATS = 32, 5


def milliseconds_an_image(predict: Callable[[], object]) -> float:
    predict()
    return 1000 * statistics.median(timeit.repeat(predict, number=1, repeat=REPEATS)) / BATCH


def predicting(run: Path, backbone: str, with_peer: bool) -> list[float]:
    """Ours, and then PyTorch's in the faster of its two memory formats."""
    model = Model.open(run, "cpu")
    images = np.random.default_rng(0).integers(256, size=(BATCH, *model.network.shape), dtype="u1")
    ours = milliseconds_an_image(lambda: model.vote_totals(images, np.arange(BATCH), quiet=True))
    if not with_peer:
        return [ours]
    import timm
    import torch

    name = BACKBONES[backbone].removeprefix("timm/")
    any_size = {"dynamic_img_size": True} if "dinov2" in name else {}
    network = timm.create_model(name, num_classes=len(model.classes), **any_size).eval()
    weights = {key: torch.tensor(model.checkpoint.arrays[key]) for key in model.network.parameters}
    network.load_state_dict(weights, strict=False)  # it also has batch norm's unused counters
    batch = torch.tensor(model.normalised(images[0]), dtype=torch.float32).movedim(3, 1)

    def in_format(layout: torch.memory_format) -> float:
        network.to(memory_format=layout)
        inputs = batch.repeat(BATCH, 1, 1, 1).contiguous(memory_format=layout)
        with torch.inference_mode():
            return milliseconds_an_image(lambda: network(inputs))

    return [ours, min(map(in_format, (torch.contiguous_format, torch.channels_last)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--backbones", choices=BACKBONES, nargs="+", default=list(BACKBONES))
    parser.add_argument("--no-peer", action="store_true", help="leave out PyTorch")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        ours, warm_up = Cudacnn(scratch / "ours"), warm_up_task(arguments.photos, scratch)
        for seed in arguments.seeds:
            divide_photos(arguments.photos, FEW, seed, scratch / str(seed))
        for backbone in arguments.backbones:
            key = [f"network={backbone}"]
            ours.train(warm_up, 0, key)
            results = [ours.measure(scratch / str(seed), seed, key) for seed in arguments.seeds]
            accuracy, seconds = map(statistics.mean, zip(*results, strict=True))
            ours.command("export", ours.run, onnx := scratch / f"{backbone}.onnx")
            size = f"{onnx.stat().st_size / 1e6:.0f} MB"
            speeds = [
                f"{ms:.2f} ms" for ms in predicting(ours.run, backbone, not arguments.no_peer)
            ]
            rows.append([backbone, f"{accuracy:.1%}", f"{seconds:.1f} s", size, *speeds])
            say(", ".join(rows[-1]))
    header = ["network", "accuracy", "whole command", "ONNX file", "an image", "in PyTorch"]
    print(table(header[: len(rows[0])], rows))


if __name__ == "__main__":
    main()
