"""What a timm user would write: frozen features and logistic regression.

    python timm_probe.py FOLDER MODEL      FOLDER holds train/CLASS/ and test/CLASS/

Prints the test accuracy as JSON, with the clock's time at the end of training. Needs torch,
torchvision, timm and scikit-learn.
"""

import json
import sys
import time

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torchvision import datasets, transforms

SIZE, DINOV2_SIZE = 160, 168


def features(model: torch.nn.Module, folder: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    steps = [
        transforms.Resize(size, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
    ]
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    with torch.inference_mode():
        batches = [model(images) for images, _ in torch.utils.data.DataLoader(photos, 32)]
    return torch.cat(batches).numpy(), np.array(photos.targets)


def main(folder: str, name: str) -> None:
    options = {"img_size": DINOV2_SIZE} if "dinov2" in name else {}
    size = options.get("img_size", SIZE)
    model = timm.create_model(name, pretrained=True, num_classes=0, **options)
    model = model.eval().to(memory_format=torch.channels_last)
    x, y = features(model, f"{folder}/train", size)
    centre = x.mean(0)
    scale = np.sqrt(((x - centre) ** 2).sum(1).mean())
    head = LogisticRegression(C=100, max_iter=500).fit((x - centre) / scale, y)
    trained_at = time.time()
    x, y = features(model, f"{folder}/test", size)
    print(json.dumps({"accuracy": head.score((x - centre) / scale, y), "trained_at": trained_at}))


if __name__ == "__main__":
    main(*sys.argv[1:])
