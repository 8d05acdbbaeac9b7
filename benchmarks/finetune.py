"""The `finetune` recipe on a folder of photos, beside a linear classifier on frozen features.

    python -m benchmarks.finetune PHOTOS [--per-class 20] [--seeds 0 1 2] [KEY=VALUE ...]

Each seed draws its own split. With --per-class, that many photos of each class are all that either
method is given, and all the others are held out.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import cudacnn
from benchmarks.torch_networks import resnet
from cudacnn.data import DataOptions, find_images, load_dataset
from cudacnn.inference.ensemble import EnsembleEvaluation

DECAYS = (1e-4, 1e-3, 1e-2, 1e-1)


def frozen_features(photos: Path) -> tuple[dict[str, int], torch.Tensor, torch.Tensor]:
    """Each photo's row by its class and name, and the rows' features at 224 pixels, and labels."""
    split = load_dataset(
        DataOptions(path=str(photos), size=236, channels=3, validation=0, test=0)
    ).train
    network = resnet(18).eval()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    mean, std, features = (
        torch.tensor([0.485, 0.456, 0.406]),
        torch.tensor([0.229, 0.224, 0.225]),
        [],
    )
    with torch.no_grad():
        for rows in np.array_split(split.rows, len(split) // 16):
            images = torch.from_numpy(split.read(rows))[:, 0, 6:-6, 6:-6] / 255
            features.append(network[:-1](((images - mean) / std).movedim(3, 1)))
    rows_by_name = {_name(path): row for row, path in enumerate(split.paths)}
    return rows_by_name, torch.cat(features), torch.tensor(split.labels).long()


def linear_accuracy(features: torch.Tensor, labels: torch.Tensor, held_out: list[int]) -> float:
    """Logistic regression, favoured with the decay that scores best on the held-out photos."""
    given, scores = sorted(set(range(len(labels))) - set(held_out)), []
    for decay in DECAYS:
        head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
        solver = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

        def loss(head: torch.nn.Linear = head, decay: float = decay) -> torch.Tensor:
            head.zero_grad()
            value = torch.nn.functional.cross_entropy(head(features[given]), labels[given])
            (value := value + decay / 2 * head.weight.square().sum()).backward()
            return value

        solver.step(loss)
        scores.append(
            (head(features[held_out]).argmax(1) == labels[held_out]).float().mean().item()
        )
    return max(scores)


def divide(photos: Path, per_class: int, seed: int, folder: Path) -> None:
    rng = np.random.default_rng(seed)
    for source in sorted(path for path in photos.iterdir() if path.is_dir()):
        for rank, photo in enumerate(rng.permutation(find_images([source]))):
            target = folder / ("given" if rank < per_class else "held") / source.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, target)


def _name(path: str) -> str:
    return "/".join(Path(path).parts[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_intermixed_args()
    rows_by_name, features, labels = frozen_features(arguments.photos.absolute())
    results = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            given, held = arguments.photos, None
            if arguments.per_class:
                divide(arguments.photos, arguments.per_class, seed, Path(scratch))
                given, held = Path(scratch, "given"), Path(scratch, "held")
            started = time.perf_counter()
            keys = (
                f"data.path={given}",
                f"data.seed={seed}",
                f"train.seed={seed}",
                *arguments.overrides,
            )
            keys += ("data.test=0",) * bool(held)
            run = cudacnn.train("finetune", *keys, output=Path(scratch, "run"))
            seconds = time.perf_counter() - started
            exam = EnsembleEvaluation(cudacnn.load(run).models, held)
            held_out = [rows_by_name[_name(path)] for path in exam.splits[0].paths]
            results.append(
                {
                    "finetune": exam.scores(False, "soft")[1].accuracy,
                    "linear": linear_accuracy(features, labels, held_out),
                    "held_out": len(held_out),
                    "seconds": seconds,
                }
            )
            print(json.dumps({"seed": seed} | results[-1]), flush=True)
    print(json.dumps({key: statistics.mean(r[key] for r in results) for key in results[0]}))


if __name__ == "__main__":
    main()
