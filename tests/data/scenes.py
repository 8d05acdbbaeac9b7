"""Synthetic images with the statistics of photos, and the edits that make copies of them."""

import cv2
import numpy as np

from tests.data.files import save_photo


def scene(seed, height=72, width=96):
    """Noise with equal energy in each octave, as photos have."""
    rng = np.random.default_rng(seed)
    octaves = (rng.normal(size=(n, n, 3)) + rng.normal(size=(n, n, 1)) for n in (3, 6, 12, 24, 48))
    total = sum(
        cv2.resize(each, (width, height), interpolation=cv2.INTER_CUBIC) for each in octaves
    )
    return (128 + 18 * total).clip(0, 255).astype(np.uint8)


def recompressed(image, quality=70):
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


def shrunk(image, factor=0.7):
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def turned(image, degrees):
    height, width = image.shape[:2]
    turn = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(image, turn, (width, height))


def augmented(image, seed):
    """As annotation tools export it: turned, cropped, perhaps mirrored, and lighter or darker."""
    rng = np.random.default_rng(seed)
    top, bottom, left, right = rng.integers(1, 7, 4)
    image = turned(image, rng.uniform(-10, 10))[top:-bottom, left:-right][:, :: rng.choice([1, -1])]
    return recompressed((image * rng.uniform(0.8, 1.2)).clip(0, 255).astype(np.uint8), 85)


def save_scenes(root, numbers, copies=0):
    """Saves each scene, or else that many edited copies of it, in class `a` or `b`."""
    for number in numbers:
        photo, folder = scene(number), root / "ab"[number % 2]
        for copy, pixels in enumerate([augmented(photo, [number, n]) for n in range(copies)]):
            save_photo(folder / f"{number}_{copy}.png", pixels)
        if not copies:
            save_photo(folder / f"{number}_.png", photo)
    return root


def video(seed, frames):
    """A slow pan, with sensor noise."""
    panorama, rng = scene(seed, 96, 96 + 2 * frames), np.random.default_rng(seed)
    views = (panorama[12:84, 2 * at : 2 * at + 96] for at in range(frames))
    return [(view + rng.normal(0, 4, view.shape)).clip(0, 255).astype(np.uint8) for view in views]


def radiograph(seed):
    """Every one shows the same lungs and ribs, a little differently."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[-1:1:64j, -1:1:64j]
    across, down = (abs(x) - rng.normal(0.4, 0.02)) / 0.25, y / rng.normal(0.65, 0.04)
    lungs = np.exp(-(across**4) - down**4)
    ribs = np.sin((y + 0.6 * x * x) * rng.normal(22, 1.5) + rng.normal())
    tissue = cv2.GaussianBlur(rng.normal(0, 45, x.shape), (0, 0), 2)
    return (200 - 130 * lungs + 15 * ribs * lungs + tissue).clip(0, 255).astype(np.uint8)


def part(seed, kind=0):
    """A part under a fixed camera: placed a little differently each time, with a blemish."""
    rng, face = np.random.default_rng(seed), scene(500 + kind, 96, 96) * 0.5 + 120
    cv2.circle(face, rng.integers(30, 66, 2).tolist(), 2, (40, 40, 40), -1)
    outline = cv2.rectangle(np.zeros(face.shape), (22 + 3 * kind, 26), (74, 70), (1, 1, 1), -1)
    pose = cv2.getRotationMatrix2D((48, 48), rng.uniform(-2, 2), 1)
    pose[:, 2] += rng.normal(0, 1, 2)
    face, outline = (cv2.warpAffine(each, pose, (96, 96)) for each in (face, outline))
    image = scene(999, 96, 96) * 0.35 * (1 - outline) + face * outline
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def still_frames(seed, frames, moving=True):
    """From a fixed camera, with sensor noise, and perhaps a ball that rolls past."""
    rng = np.random.default_rng(seed)
    for at in range(frames):
        view = cv2.circle(scene(seed), (10 + 2 * at, 36), 6 * moving, (250, 250, 250), -1)
        yield (view + rng.normal(0, 4, view.shape)).clip(0, 255).astype(np.uint8)
