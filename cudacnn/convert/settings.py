"""The original's globals as our `augment`, `train` and `vote` sections."""

import statistics
from typing import Any

from cudacnn.convert.data import Data
from cudacnn.convert.network import Entry
from cudacnn.convert.syntax import Block

SWITCHES = ("CROP", "SCALE", "ROTATION", "DISTORTION", "HORIZONTAL", "WHITE_NOISE", "TEST_EPOCH")
COMMANDS = {"SHOWIMAGE": "preview", "IS_GRADIENT_CHECKING": "gradcheck"}
ALPHA_PER_DISTORTION = 4  # its Gaussian's normaliser lacks one factor of sigma, which is 4
RATE, FULL_BATCH = 0.02, 128  # smaller batches get a rate in proportion


def note_switches(top: Block, notes: list[str]) -> None:
    if missing := [key for key in SWITCHES if key not in top.settings]:
        notes.append(f"missing, and taken as off: {', '.join(missing)}")
    for key, command in COMMANDS.items():
        if _is_true(top, key, notes):
            notes.append(f"{key} is left out: run `cudacnn {command}` on the config")


def augment_section(top: Block, data: Data, notes: list[str]) -> dict[str, Any]:
    crop, side = top.whole("CROP", 0, default="0"), min(data.preprocessing.shape[1:3])
    if crop >= side:
        raise top.error("CROP", f"a `CROP` of {crop} leaves nothing of images of {side} pixels")
    section: dict[str, Any] = {"crop": crop, "flip": _is_true(top, "HORIZONTAL", notes)}
    section |= _warp(top, data, notes) | {"noise": _noise(top, data, notes)}
    return {key: value for key, value in section.items() if value}


def train_section(top: Block, data: Data, network: list[Entry], notes: list[str]) -> dict[str, Any]:
    """The `train` section. The commonest weight decay moves there from the layers."""
    decay = statistics.mode(entry["weight_decay"] for entry in network if "weight_decay" in entry)
    for entry in network:
        if entry.get("weight_decay") == decay:
            del entry["weight_decay"]
    batch = top.whole("BATCH_SIZE")
    epochs = 30 if data.preprocessing.shape[3] == 1 else 100
    rate = RATE * min(batch / FULL_BATCH, 1)
    notes += [
        f"train: the original's schedule was compiled in; this is {epochs} epochs of Nesterov SGD "
        f"from a rate of {rate:g} down a cosine, with a warm-up and clipped gradients",
        "train: initW and initType are left out, as they suit only the original's input scaling. "
        "Images are normalised by the training split, and weights drawn to suit their fan-in",
        "train: a tenth of the training images is held out to choose the best epoch, which the "
        "original chose on the test split",
    ]
    section = {"epochs": epochs, "batch_size": batch, "optimizer": "nesterov", "lr": rate}
    return section | {"warmup": 0.03, "clip": 5} | ({"weight_decay": decay} if decay else {})


def vote_section(top: Block, data: Data, epochs: int, notes: list[str]) -> dict[str, Any]:
    every = top.whole("TEST_EPOCH", 0, default="0")
    notes.append("vote: votes are hard, as in the original, but ties go by probability")
    section = {"mode": "hard", "views": "combinations"}
    if 0 < every <= epochs and data.has_validation:
        notes.append(f"vote: TEST_EPOCH = {every} is `every`, and scores the validation split")
        return section | {"every": every}
    reason = "never comes round" if data.has_validation else "has no validation images to score"
    notes.append(f"vote: TEST_EPOCH = {every} {reason}; `cudacnn test --vote` votes")
    return section


def _warp(top: Block, data: Data, notes: list[str]) -> dict[str, Any]:
    scale = top.number("SCALE", below=100, default="0")
    rotation = top.number("ROTATION", below=360, default="0")
    distortion = abs(top.number("DISTORTION", -250, 250, default="0"))
    if scale < 1 and rotation < 1 and distortion < 0.1:
        if scale or rotation or distortion:
            notes.append(
                "augment: no warp, as in the original, which needed a SCALE or ROTATION of 1, "
                "or a DISTORTION of 0.1"
            )
        return {}
    elastic = ALPHA_PER_DISTORTION * distortion
    if scale:
        notes.append(f"augment: SCALE is in percent, so `scale` is {scale / 100:g}, up or down")
    if elastic:
        notes.append(f"augment: `elastic` is Simard's alpha, 4 x DISTORTION = {elastic:g}")
    fill = "black" if data.reader == "mnist" else None  # its -1 is black only in that scaling
    return {"scale": scale / 100, "rotate": min(rotation, 180), "elastic": elastic, "fill": fill}


def _noise(top: Block, data: Data, notes: list[str]) -> float:
    given = top.number("WHITE_NOISE", default="0")
    if given < 0.01:
        if given:
            notes.append(
                "augment: no noise, as in the original, which needed a WHITE_NOISE of 0.01"
            )
        return 0
    noise = float(f"{given * abs(data.scaling.std) / statistics.mean(data.preprocessing.std):.2g}")
    notes.append(f"augment: WHITE_NOISE on pixels of {data.scaling.formula} is {noise:g} on ours")
    return noise


def _is_true(top: Block, key: str, notes: list[str]) -> bool:
    word = top.word(key, "false")
    if word not in ("true", "false"):
        notes.append(f"{key} is off, as in the original: `{word[:60]}` is not `true`")
    return word == "true"
