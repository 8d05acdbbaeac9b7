"""No image that a model has seen, or a copy of one, is scored as unseen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from safetensors.numpy import load_file

from cudacnn.data.held_out import load_held_out, load_labelled
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import VALIDATION
from cudacnn.errors import InputError
from tests.data.files import (
    idx_bytes,
    load,
    load_unsplit,
    noise,
    provenance_of,
    save_npz,
    save_photo,
)
from tests.data.scenes import recompressed, save_scenes, scene, shrunk, video

CONFIG = """
data: {path: photos, size: 8, test: 0.2, validation: 0.2}
network: [{type: SoftMax}]
train: {epochs: 1}
report: false
"""


def scenes_in(split):
    return {Path(path).name.split("_")[0] for path in split.paths}


def save_again(root):
    for at, path in enumerate(sorted(root.rglob("*.png"))):
        pixels = recompressed(shrunk(np.asarray(Image.open(path))))
        save_photo(path.with_name(f"renamed-{at * 7919 % 1000}.png"), pixels)
        path.unlink()


def scored(cli, *arguments):
    return json.loads(cli("test", *arguments, "--json").stdout)


@pytest.fixture
def config(cli):
    Path("run.yaml").write_text(CONFIG)
    return "run.yaml"


def test_copies_stay_on_one_side_whatever_the_size_and_check_shows_them(cli, config, tmp_path):
    path = save_scenes(tmp_path / "photos", range(30), copies=3)
    data = load(path, size=8, test=0.2)
    assert [len(scenes_in(split)) for split in data.splits.values()] == [22, 2, 6]
    assert load(path, size=[40, 20], fit="pad", test=0.2).test.paths == data.test.paths
    assert len(json.loads(cli("check", config, "--json").stdout)["copies"]) == 30
    assert "0_0.png, " in cli("check", config).stdout


def test_arrays_are_searched_too(tmp_path):
    images = np.stack([scene(at // 2)[:, :: 1 - 2 * (at % 2)] for at in range(80)])
    data = load(save_npz(tmp_path, train_images=images, train_labels=np.arange(80) // 40))
    assert sum(len(set(split.rows // 2)) for split in data.splits.values()) == 40


def test_videos_are_held_out_whole_unless_a_class_is_one_video(tmp_path):
    for seed, (label, frames) in enumerate([("a", 12)] * 5 + [("b", 40)]):
        for at, frame in enumerate(video(seed, frames)):
            save_photo(tmp_path / label / f"{seed}_{at:02}.png", frame)
    data = load(tmp_path, size=8, test=0.2, validation=0)
    assert np.bincount(data.test.labels).tolist() == [12, 8]
    assert scenes_in(data.test) & scenes_in(data.train) == {"5"}
    assert any("frames of one scene" in finding for finding in data.findings)


def test_copies_in_a_given_test_split_are_left_out_and_counted(cli, config, tmp_path):
    save_scenes(tmp_path / "photos/train", range(20))
    save_scenes(tmp_path / "photos/test", range(16, 26), copies=1)
    assert "Left out 4 of the 10 test images" in cli("train", config).stderr
    assert scored(cli)["images"] == 6
    cli("train", "--resume", "train.epochs=2")
    for path in "photos", "photos/test":
        result = scored(cli, "--data", path)
        assert (result["images"], result["seen"], result["unseen"]["images"]) == (10, 4, 6)
    assert result["unseen"]["accuracy"] == scored(cli)["accuracy"]
    assert "unseen  " in cli("test", "--data", "photos/test").stdout


def test_a_given_split_of_nothing_but_copies_is_carved_afresh(tmp_path):
    save_scenes(tmp_path / "train", range(20))
    save_scenes(tmp_path / "val", range(4), copies=1)
    data = load(tmp_path, size=8, test=0)
    assert len(data.validation) == 2 and not scenes_in(data.validation) & scenes_in(data.train)
    again = load_dataset(DataOptions(path=str(tmp_path), size=8, test=0), provenance_of(data))
    assert again.fingerprint == data.fingerprint


def test_a_published_benchmark_keeps_its_splits_whole(tmp_path):
    images, labels = noise(20, 6, 6), np.arange(20, dtype=np.uint8) % 2
    for prefix, count in ("train", 20), ("t10k", 6):
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(idx_bytes(images[:count]))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(idx_bytes(labels[:count]))
    data = load(tmp_path, validation=0)
    assert len(data.test) == 6 and "Leak" in data.findings[0]
    assert len(load_held_out(provenance_of(data, path=tmp_path), data.classes).split) == 6


def test_new_copies_of_training_photos_count_as_seen(cli, config, tmp_path):
    save_scenes(tmp_path / "photos", range(20))
    cli("train", config, "data.test=0")
    save_scenes(tmp_path / "other", range(14, 30), copies=1)
    assert scored(cli, "--data", "other")["seen"] == 6
    save_again(save_scenes(tmp_path / "again", range(14, 30)))
    shutil.rmtree("photos")
    assert scored(cli, "--data", "again")["seen"] == 6


def test_the_held_out_photos_are_found_after_all_are_saved_again(tmp_path):
    data = load(save_scenes(tmp_path, range(40)), size=16, test=0.2)
    run, before = provenance_of(data, path=tmp_path, size=16), np.array(data.test.images)
    save_again(tmp_path)
    save_scenes(tmp_path, range(40, 50))
    found = load_held_out(run, data.classes)
    after = found.split.read(found.split.rows).astype(int)
    assert len(after) == 8 and not found.seen.any()
    originals = {abs(before - image).mean((1, 2, 3, 4)).argmin() for image in after}
    assert originals == set(data.test.rows)
    assert len(load_held_out(run, data.classes, VALIDATION).split) == len(data.validation)

    without_hashes = replace(run, images=replace(run.images, hashes=run.images.hashes[:0]))
    with pytest.raises(InputError, match="cannot be found"):
        load_held_out(without_hashes, data.classes)


def test_missing_test_photos_are_counted_and_then_refused(tmp_path):
    data = load(save_scenes(tmp_path, range(40)), size=8, test=0.2)
    run = provenance_of(data, path=tmp_path, size=8)
    Path(data.test.paths[0]).unlink()
    assert "1 of the run's 8 test images" in load_held_out(run, data.classes).findings[-1]
    for path in data.test.paths[1:5]:
        Path(path).unlink()
    with pytest.raises(InputError, match="5 of the run's 8"):
        load_held_out(run, data.classes)


def test_what_any_ancestor_trained_on_is_never_held_out(cli, config, tmp_path):
    save_scenes(tmp_path / "photos", range(40))
    cli("train", config, "--output", "first")
    cli("train", config, "train.weights=first", "data.seed=1", "--output", "second")
    first, second = (load_file(f"{run}/last.safetensors") for run in ("first", "second"))
    for key in "data:test", "data:validation":
        assert len(first[key]) and np.array_equal(first[key], second[key])

    save_scenes(tmp_path / "more", range(60), copies=1)
    cli("train", config, "train.weights=second", "data.path=more", "--output", "third")
    cli("test", "third", "--csv", "third.csv")
    own = load(tmp_path / "photos", size=8, test=0.2, validation=0.2)
    held_out = {Path(row).name.split("_")[0] for row in Path("third.csv").read_text().split()[1:]}
    assert len(held_out) == 12 and not held_out & (scenes_in(own.train) | scenes_in(own.validation))


def test_few_unseen_images_are_shared_between_validation_and_test(tmp_path):
    run = provenance_of(load_unsplit(save_scenes(tmp_path, range(60)), size=8))
    options = DataOptions(path=str(tmp_path), size=8)
    assert "weights have not seen" in load_dataset(options, ancestor=run).findings[-1]
    save_scenes(tmp_path, range(60, 66))
    data = load_dataset(options, ancestor=run)
    assert len(data.validation) and len(data.test)
    assert scenes_in(data.validation) | scenes_in(data.test) == set(map(str, range(60, 66)))


def test_copies_of_a_version_1_runs_photos_count_as_seen(tmp_path):
    data = load_unsplit(save_scenes(tmp_path / "own", range(20)), size=8)
    run = provenance_of(data, path=tmp_path / "own", size=8)
    run = replace(run, images=replace(run.images, validation=None, hashes=run.images.hashes[:0]))
    save_again(save_scenes(tmp_path / "other", range(14, 30)))
    assert load_labelled(tmp_path / "other", run, data.classes).seen.sum() == 6


def test_an_image_in_both_the_training_and_validation_splits_counts_as_trained_on(tmp_path):
    save_scenes(tmp_path / "train", range(8))
    data = load(save_scenes(tmp_path / "val", range(8, 14)).parent, size=8, test=0)
    run = provenance_of(data, path=tmp_path, size=8, test=0)
    # As version 1 recorded it, which left no copies out.
    seen = np.concatenate([data.validation.digests[:1], run.images.seen])
    run = replace(run, images=replace(run.images, seen=seen, hashes=run.images.hashes[:0]))
    shutil.copy(data.validation.paths[0], tmp_path / "train/a")
    assert load_held_out(run, data.classes, VALIDATION).seen.tolist() == [True] + [False] * 5


@pytest.mark.parametrize("count, seed", [(60, 0), *((7, seed) for seed in range(12))])
def test_a_version_1_record_gives_back_its_own_splits(tmp_path, count, seed):
    labels = np.arange(count) > 0
    path = save_npz(tmp_path, train_images=noise(count, 4, 4), train_labels=labels * 1)
    data = load(path, seed=seed, test=0.2)
    run = provenance_of(data)
    run = replace(run, images=replace(run.images, validation=None, hashes=run.images.hashes[:0]))
    other_draw = DataOptions(path=str(path), seed=99, test=0.2)
    assert load_dataset(other_draw, resumed=run).fingerprint == data.fingerprint
    assert load_dataset(other_draw, ancestor=run).fingerprint == data.fingerprint
