"""What a timm user would write: frozen features and logistic regression.

    python timm_probe.py FOLDER      FOLDER holds train/CLASS/ and test/CLASS/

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

MODEL, SIZE = "convnext_tiny.fb_in22k_ft_in1k", 160


def features(model: torch.nn.Module, folder: str) -> tuple[np.ndarray, np.ndarray]:
    steps = [
        transforms.Resize(SIZE, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(SIZE),
        transforms.ToTensor(),
        transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
    ]
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    with torch.inference_mode():
        batches = [model(images) for images, _ in torch.utils.data.DataLoader(photos, 32)]
    return torch.cat(batches).numpy(), np.array(photos.targets)


def main(folder: str) -> None:
    model = timm.create_model(MODEL, pretrained=True, num_classes=0)
    model = model.eval().to(memory_format=torch.channels_last)
    x, y = features(model, f"{folder}/train")
    centre = x.mean(0)
    scale = np.sqrt(((x - centre) ** 2).sum(1).mean())
    head = LogisticRegression(C=100, max_iter=500).fit((x - centre) / scale, y)
    trained_at = time.time()
    x, y = features(model, f"{folder}/test")
    print(json.dumps({"accuracy": head.score((x - centre) / scale, y), "trained_at": trained_at}))


if __name__ == "__main__":
    main(sys.argv[1])
