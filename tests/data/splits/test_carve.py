import numpy as np

from tests.data.files import load, noise, save_folder, save_npz


def test_splits_are_stratified_disjoint_and_seeded(tmp_path):
    labels = np.repeat([0, 1, 2, 3], [200, 50, 2, 1])
    path = save_npz(tmp_path, train_images=noise(253, 4, 4), train_labels=labels)
    data = load(path, test=0.2, validation=0.9)
    assert np.bincount(data.test.labels).tolist() == [40, 10]
    assert np.bincount(data.train.labels).tolist() == [16, 4, 1, 1]
    assert sorted(np.concatenate([s.rows for s in data.splits.values()])) == list(range(253))
    assert np.array_equal(load(path, test=0.2, size=2).test.rows, data.test.rows)
    assert not np.array_equal(load(path, test=0.2, seed=1).test.rows, data.test.rows)
    assert "imbalanced" in data.findings[0]


def test_duplicates_stay_on_one_side(tmp_path):
    images = np.tile(noise(40, 4, 4), (3, 1, 1))
    data = load(save_npz(tmp_path, train_images=images, train_labels=np.arange(120) % 2))
    assert sum(len(set(split.rows % 40)) for split in data.splits.values()) == 40
    assert len(data.test) == 12


def test_groups_stay_on_one_side_even_when_linked_by_a_duplicate(tmp_path):
    save_folder(tmp_path, {"all": 36})
    (tmp_path / "all/6.png").write_bytes((tmp_path / "all/0.png").read_bytes())
    rows = [f"all/{i}.png,{i % 2},patient{i // 6}" for i in range(36)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    for seed in range(8):
        data = load(tmp_path, seed=seed, test=0.3, validation=0.05)
        assert sum(len(set(np.maximum(s.rows // 6, 1))) for s in data.splits.values()) == 5


def test_new_images_move_few_old_ones(tmp_path):
    images, labels = noise(1100, 4, 4), np.arange(1100) % 2
    before = load(save_npz(tmp_path, train_images=images[100:], train_labels=labels[100:]))
    after = load(save_npz(tmp_path, train_images=images, train_labels=labels))
    assert not np.isin(after.test.digests, before.train.digests).any()


def test_too_few_images_to_hold_any_out(tmp_path):
    data = load(save_folder(tmp_path, {"a": 2, "b": 1}))
    assert (len(data.train), data.validation, data.test) == (3, None, None)
    assert "no validation split" in data.findings[0]


def test_given_splits_are_kept_without_their_copies_of_training_images(tmp_path):
    save_folder(tmp_path, {"train/a": 10, "train/b": 10, "Valid/b": 2})
    (tmp_path / "Valid/b/copy.png").write_bytes((tmp_path / "train/b/3.png").read_bytes())
    data = load(tmp_path, test=0)
    assert data.validation.labels.tolist() == [1, 1]
    (leak,) = data.findings
    assert "Left out 1 of the 3 validation images" in leak and "copy.png" in leak
