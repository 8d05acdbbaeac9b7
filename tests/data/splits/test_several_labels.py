import numpy as np
import pytest

from cudacnn.data.held_out import load_held_out, load_labelled
from cudacnn.data.splits.folds import assign_folds
from tests.data.files import load, load_unsplit, noise, provenance_of, save_folder, save_npz

NAMES = ["common", "half", "scarce", "rare", "tiny"]


def flags_of(count, seed=0):
    """The two rarest labels occur only beside others, and some images have none."""
    flags = np.random.default_rng(seed).random((count, 5)) < [0.7, 0.4, 0.1, 0, 0]
    flags[np.flatnonzero(flags[:, 2])[:10], 3] = True
    flags[np.flatnonzero(flags[:, 0])[-3:], 4] = True
    return flags


@pytest.mark.parametrize("seed", range(4))
def test_each_split_has_its_share_of_each_label(tmp_path, seed):
    flags = flags_of(400, seed)
    path = save_npz(tmp_path, x=noise(400, 4, 4), y=flags, classes=NAMES)
    data = load(path, multilabel=True, seed=seed, test=0.2)
    assert data.classes == tuple(NAMES)
    for split in data.splits.values():
        assert np.array_equal(split.labels, flags[split.rows])
        assert split.labels.any(0).all() and not split.labels.any(1).all()
    np.testing.assert_allclose(data.test.labels.sum(0), 0.2 * flags.sum(0), 0.1, 1)
    assert 70 <= len(data.test) <= 90


@pytest.mark.parametrize("group_size", [1, 4])
def test_each_fold_has_its_share_of_each_label(group_size):
    flags, keys = flags_of(400), np.random.default_rng(1).permutation(400) // group_size
    assigned = assign_folds(flags, keys, 3)
    counts = np.stack([flags[assigned == fold].sum(0) for fold in range(3)])
    assert counts.all() and (np.ptp(counts, axis=0) <= 3 * group_size).all()
    assert len(set(zip(keys, assigned, strict=True))) == 400 // group_size


def test_other_data_is_matched_by_name(tmp_path):
    flags = flags_of(200)
    path = save_npz(tmp_path, x=noise(200, 4, 4), y=flags, classes=NAMES)
    data = load(path, multilabel=True)
    run = provenance_of(data, path=path, multilabel=True)
    assert np.array_equal(load_held_out(run, data.classes).split.labels, data.test.labels)
    save_npz(tmp_path, x=noise(200, 4, 4, seed=1), y=flags[:, ::-1], classes=NAMES[::-1])
    assert np.array_equal(load_labelled(path, run, data.classes).split.labels, flags)


def test_a_photo_in_two_class_folders_has_both_labels(tmp_path):
    save_folder(tmp_path, {"a": 2, "b": 1})
    (tmp_path / "b/copy.png").write_bytes((tmp_path / "a/1.png").read_bytes())
    data = load_unsplit(tmp_path, multilabel=True)
    assert data.train.labels.tolist() == [[1, 0], [1, 1], [0, 1], [1, 1]]
