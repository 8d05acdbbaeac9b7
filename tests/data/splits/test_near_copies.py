import numpy as np
import pytest

from cudacnn.data.download import QUICKSTART
from cudacnn.data.splits import groups, hashes, neighbours
from cudacnn.data.splits.near_copies import find_near_copies
from cudacnn.data.splits.thumbnails import thumbnail
from tests.data.files import load, save_npz
from tests.data.scenes import (
    augmented,
    part,
    radiograph,
    recompressed,
    scene,
    shrunk,
    still_frames,
    turned,
    video,
)

EDITS = {
    "shrunk": lambda image: recompressed(shrunk(image)),
    "stretched": lambda image: image.repeat(2, 0),
    "mirrored": lambda image: image[:, ::-1],
    "upside down": lambda image: image[::-1],
    "on its side": np.rot90,
    "turned": lambda image: turned(image, 14),
    "cropped": lambda image: image[4:-8, 12:-3],
    "grey and darker": lambda image: image.mean(2, keepdims=True) * 0.5,
    "in 16 bits": lambda image: image * np.uint16(257),
}


def thumbnails(images):
    return np.stack([thumbnail(np.atleast_3d(image)) for image in images])


def grouped(images, labels=None):
    labels = np.zeros(len(images), int) if labels is None else labels
    return find_near_copies(thumbnails(images).__getitem__, labels)


@pytest.mark.parametrize("edit", EDITS)
def test_each_copy_joins_its_original_and_nothing_else(edit):
    photos = [scene(seed) for seed in range(30)]
    found = grouped(photos + [EDITS[edit](photo) for photo in photos[:15]])
    assert found.tolist() == [*range(30), *range(15)]


def test_frames_are_chained_in_any_order():
    frames = [frame for seed in range(5) for frame in video(seed, 30)]
    order = np.random.default_rng(0).permutation(150)
    found = grouped([frames[at] for at in order])
    assert np.array_equal(found, groups.equal_values(order // 30))


def test_images_that_are_all_alike_stay_apart_but_their_copies_do_not():
    scans = [radiograph(seed) for seed in range(100)]
    found = grouped(scans + [recompressed(scan, 85) for scan in scans[:10]])
    assert found.tolist() == [*range(100), *range(10)]


@pytest.mark.parametrize("one_class", [False, True])
def test_few_garments_are_taken_for_copies_though_some_are_odd(one_class):
    with np.load(QUICKSTART) as sample:
        images, labels = sample["train_images"][:600], sample["train_labels"][:600]
    images[::8] = 255 - images[::8]
    assert len(set(grouped(images, labels * (not one_class)))) >= 598


PARTS = {
    "with odd ones": lambda at: part(at) if at % 5 else 255 - part(at) if at % 10 else scene(at),
    "of three kinds": lambda at: part(at, at % 3),
    "sorted by kind": lambda at: part(at, at // 40),
}


@pytest.mark.parametrize("parts", PARTS)
def test_parts_under_a_fixed_camera_stay_apart(parts):
    assert len(set(grouped([*map(PARTS[parts], range(120))]))) == 120


@pytest.mark.parametrize(("scenes", "moving"), [(1, True), (2, False), (6, False)])
def test_the_frames_of_a_fixed_camera_are_grouped(scenes, moving):
    frames = [frame for seed in range(scenes) for frame in still_frames(seed, 24, moving)]
    order = np.arange(len(frames))
    if scenes > 2:  # among that many scenes, the files need not be in order
        np.random.default_rng(0).shuffle(order)
    assert np.array_equal(grouped([frames[at] for at in order]), groups.equal_values(order // 24))


def test_the_search_can_be_turned_off(tmp_path):
    images = np.stack([scene(at // 2)[:, :: (-1) ** at] for at in range(20)] + [scene(0)])
    path = save_npz(tmp_path, train_images=images, train_labels=np.arange(21) // 10 % 2)
    assert len(load(path).copies) == 10
    assert load(path, near_copies=False).copies == [["image 0", "image 20"]]


def test_a_large_class_is_searched_in_linear_time(monkeypatch):
    compared, search = [], neighbours._nearest_within
    monkeypatch.setattr(neighbours, "EXHAUSTIVE", 100)
    monkeypatch.setattr("cudacnn.data.splits.near_copies.LARGE_SET", 100)
    monkeypatch.setattr(
        neighbours, "_nearest_within", lambda x, *n: compared.append(len(x) ** 2) or search(x, *n)
    )
    photos = [scene(seed) for seed in range(400)]
    found = grouped(photos + [recompressed(shrunk(photo))[:, ::-1] for photo in photos])
    assert (found[400:] == np.arange(400)).mean() > 0.98 and len(set(found[:400])) == 400
    assert sum(compared) < 4 * neighbours.LEAF * 800


def test_blank_images_and_classes_of_one_are_left_alone():
    images = [np.full((9, 9), level, np.uint8) for level in (0, 7, 255)] + [scene(0)]
    assert grouped(images, np.array([0, 0, 0, 1])).tolist() == [0, 1, 2, 3]


def test_hashes_match_photos_that_were_saved_again_and_no_others():
    photos = [scene(seed) for seed in range(300)]
    known = hashes.perceptual_hashes(thumbnails(photos[:200]))
    again = hashes.perceptual_hashes(thumbnails([recompressed(shrunk(p)) for p in photos[100:]]))
    assert hashes.match(again, known).tolist() == [*range(100, 200), *[-1] * 100]


def test_augmented_copies_are_nearly_all_found():
    found = grouped([augmented(scene(at // 3), at) for at in range(150)])
    assert (found == np.arange(150) // 3 * 3).mean() > 0.97
