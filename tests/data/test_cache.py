import errno
import gzip
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import psutil
import pytest

from cudacnn.data import DataSplit, digests, integrity, unpacked
from cudacnn.data.layouts import published
from cudacnn.data.preprocessing import batches, statistics
from cudacnn.errors import Failure
from cudacnn.kernels.cache import cached_bytes, evict_unused
from tests.data.files import (
    idx_bytes,
    load,
    load_unsplit,
    noise,
    pixels_of,
    save_folder,
    save_npz,
    save_photo,
)
from tests.faults.windows import windows_sharing_rules

LOAD = """
import os, sys
from cudacnn.data.options import DataOptions
from cudacnn.data.load import load_dataset
from cudacnn.data.preprocessing import photos
{}
print(load_dataset(DataOptions(path=sys.argv[1], size={})).preprocessing.mean)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return save_folder(tmp_path / "photos", {"a": 10, "b": 10})


def start(folder, setup="", size=None):
    command = [sys.executable, "-c", LOAD.format(setup, size), folder]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def record_decoding(monkeypatch):
    decoded, decode = [], batches.decode
    monkeypatch.setattr(
        batches, "decode", lambda path, *more: decoded.append(path) or decode(path, *more)
    )
    return decoded


def test_only_changed_files_are_decoded_again(folder, cache, monkeypatch):
    first = load_unsplit(folder)
    before, files = pixels_of(first.train), len([*cache.glob("photos/**/*")])
    decoded = record_decoding(monkeypatch)
    assert load_unsplit(folder).fingerprint == first.fingerprint
    changed, status = folder / "b/9.png", (folder / "b/9.png").stat()
    save_photo(changed, noise(6, 8, 3))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    (folder / "a/0.png").unlink()
    after = pixels_of(load_unsplit(folder).train)
    assert decoded == [str(changed)]
    assert np.array_equal(after[:-1], before[1:-1])
    assert np.array_equal(after[-1, 0], noise(6, 8, 3))
    assert len([*cache.glob("photos/**/*")]) == files
    assert np.array_equal(pixels_of(first.train), before)  # a running job keeps its pixels


def test_a_killed_build_and_then_several_processes_at_once(folder):
    load(folder)
    save_photo(folder / "a/new.png", noise(6, 8, 3))
    killed = start(folder, "photos.np.savez = lambda *_, **__: os._exit(9)")
    killed.communicate()
    assert killed.returncode == 9
    outputs = [process.communicate()[0] for process in [start(folder) for _ in range(3)]]
    assert outputs == [f"{load(folder).preprocessing.mean}\n"] * 3


def zero_second_half(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(status.st_size - status.st_size // 2))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [zero_second_half, lambda path: os.truncate(path, 9), os.unlink])
@pytest.mark.parametrize("name", ["pixels", "thumbnails", "index.npz", "complete"])
@pytest.mark.parametrize("always_verified", [0, 2**24])
def test_a_damaged_cache_is_rebuilt(folder, cache, monkeypatch, name, damage, always_verified):
    monkeypatch.setattr(integrity, "ALWAYS_VERIFIED_BYTES", always_verified)
    expected = pixels_of(load(folder).train)
    damage(next(cache.rglob(name)))
    decoded = record_decoding(monkeypatch)
    assert np.array_equal(pixels_of(load(folder).train), expected) and len(decoded) == 20


def test_large_entries_are_read_through_again_only_after_a_restart(folder, monkeypatch):
    monkeypatch.setattr(integrity, "ALWAYS_VERIFIED_BYTES", 0)
    load(folder)
    monkeypatch.setattr(integrity, "checksum", checksum := mock.Mock(wraps=integrity.checksum))
    for boot_time, is_read in (psutil.boot_time(), False), (100, True), (100, False):
        monkeypatch.setattr(psutil, "boot_time", mock.Mock(return_value=boot_time))
        checksum.reset_mock()
        load(folder)
        assert checksum.called == is_read


def test_every_file_is_synced_before_the_entry_is_marked_complete(folder, cache, monkeypatch):
    synced = set()

    def fsync(descriptor):
        assert not [*cache.rglob("complete")]
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    load(folder)
    for name in "pixels", "thumbnails", "index.npz", "complete":
        assert next(cache.rglob(name)).stat().st_ino in synced


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("RLIMIT_FSIZE, (2**20, 2**20)", "ulimit -f"),
        ("RLIMIT_AS, (psutil.Process().memory_info().vms + 2**25,) * 2", "ulimit -v"),
    ],
)
def test_a_limit_of_the_process_is_blamed_on_itself(folder, limit, message):
    if "RLIMIT_AS" in limit:  # decoding would run out of memory first
        load(folder, size=1024)
    setup = f"import psutil, resource; resource.setrlimit(resource.{limit})"
    assert message in start(folder, setup, size=1024).communicate()[1].splitlines()[-1]


def test_small_entries_are_removed_by_the_same_rule_and_nothing_else_is(cache):
    for name in "used", "unused":
        cached_bytes("kernels", name, name.encode)
    (cache / "kernels/notes.txt").touch()
    for file in (cache / "kernels").iterdir():
        os.utime(file, (0, 0))
    assert cached_bytes("kernels", "used", bytes) == b"used"
    evict_unused(cache / "kernels")
    assert {file.stem for file in (cache / "kernels").iterdir()} == {"used", "notes"}


def test_entries_unused_for_long_are_removed(folder, cache):
    load(folder, size=2)
    stale = next(cache.rglob("pixels")).parents[1]
    os.utime(stale, (0, 0))
    load(folder, size=3)
    load(folder, size=4)
    assert not stale.exists()
    assert len(list(cache.rglob("pixels"))) == 2


def test_a_cache_that_cannot_be_made_only_costs_time(folder, cache, capsys):
    cache.touch()
    assert len(load_unsplit(folder).train) == 20
    assert "a temporary folder is used" in capsys.readouterr().err


@pytest.fixture
def unprivileged():
    """A folder, and a way to make it read-only. Root ignores permissions, so it becomes nobody."""
    with tempfile.TemporaryDirectory() as name:
        user = os.geteuid()

        def make_read_only():
            for path in Path(name), *Path(name).rglob("*"):
                if path.stat().st_mode & 0o777 != 0o555:  # chmod would mark a photo as changed
                    path.chmod(0o555)
            os.seteuid(user or 65534)

        yield Path(name), make_read_only
        os.seteuid(user)


@pytest.mark.parametrize("outdated", [False, True])
def test_a_read_only_cache_is_read(unprivileged, monkeypatch, outdated):
    root, make_read_only = unprivileged
    monkeypatch.setenv("CUDACNN_CACHE", str(root / "cache"))
    folder = save_folder(root / "photos", {"a": 10, "b": 10})
    for path in folder.rglob("*"):
        path.chmod(0o555)
    before = pixels_of(load_unsplit(folder).train)
    if outdated:
        save_photo(folder / "b/new.png", noise(6, 8, 3))
    decoded = record_decoding(monkeypatch)
    make_read_only()
    after = pixels_of(load_unsplit(folder).train)
    assert np.array_equal(after[:20], before) and len(after) == 20 + outdated
    assert decoded == [str(folder / "b/new.png")] * outdated


def test_on_windows_a_photo_can_be_added_while_the_cache_is_mapped(folder, cache):
    with windows_sharing_rules():
        running = load_unsplit(folder)
        save_photo(folder / "a/new.png", noise(6, 8, 3))
        assert len(load_unsplit(folder).train) == 21
        assert len(pixels_of(running.train)) == 20 and len([*cache.rglob("pixels")]) == 2
        del running
        (folder / "a/new.png").unlink()
        load(folder)
    assert len([*cache.rglob("pixels")]) == 1


def test_waiting_for_another_process_is_announced(folder, cache):
    load(folder)
    save_photo(folder / "a/new.png", noise(6, 8, 3))
    with filelock.FileLock(next(cache.rglob("*.lock"))):
        process = start(folder)
        assert process.stderr.readline().startswith("waiting for another process")
    assert process.communicate()[0] == f"{load(folder).preprocessing.mean}\n"


def test_full_disk(folder, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Failure, match=r"No space left.*Free some"):
        load(folder)
    assert not list(cache.glob("photos/*/*"))


def test_reading_does_not_keep_the_pixels_in_memory(tmp_path):
    (tmp_path / "pixels").write_bytes(bytes(2**26))
    images = np.memmap(tmp_path / "pixels", np.uint8, "r", shape=(1024, 1, 256, 256, 1))
    split = DataSplit(images, np.arange(1024), np.zeros(1024, int))
    before = psutil.Process().memory_info().rss
    for rows in np.split(split.rows, 64):
        split.read(rows)
    assert psutil.Process().memory_info().rss - before < 2**24


@pytest.fixture
def zipped(tmp_path, monkeypatch):
    """Saves images as gzipped idx files, which count as large."""
    monkeypatch.setattr(unpacked, "CACHED_FROM_BYTES", 1000)
    monkeypatch.setattr(statistics, "CACHED_FROM_VALUES", 1000)

    def save(images):
        (tmp_path / "idx").mkdir(exist_ok=True)
        labels = np.arange(len(images), dtype=np.uint8) % 2
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            (tmp_path / f"idx/train-{name}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array)))
        return tmp_path / "idx"

    return save


def require_images(path, images):
    data = load_unsplit(path)
    assert np.array_equal(pixels_of(data.train).squeeze(), images)
    assert data.train.digests.tolist() == [*map(digests.digest_of, images)]
    assert data.preprocessing.mean == pytest.approx([images.mean() / 255], 1e-9)
    return data


def test_a_benchmark_is_read_hashed_and_measured_once_unless_it_changes(zipped):
    images = noise(60, 8, 8)
    for level in 1, 2:
        images[-1, -1, -1] = level
        first = require_images(path := zipped(images), images)
        with (
            mock.patch.object(published, "_read_idx", None),
            mock.patch.object(digests, "digest_each", None),
            mock.patch.object(statistics, "_moments", None),
        ):
            again = require_images(path, images)
        assert (again.summary, again.fingerprint) == (first.summary, first.fingerprint)


def test_the_digests_of_a_large_array_follow_its_contents(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(digests, "CACHED_FROM", 50)
    monkeypatch.setattr(digests, "PIECE_BYTES", 1000)
    images = noise(60, 8, 8)
    for entries in 1, 2:
        images[-1, -1, -1] = entries
        path = save_npz(tmp_path, train_images=images, train_labels=np.arange(60) % 2)
        for _ in range(2):
            require_images(path, images)
        assert len([*cache.glob("digests/*")]) == entries


@pytest.mark.parametrize("file", ["unpacked/*/1/images.npy", "unpacked/*/1/d*", "statistics/*"])
def test_damaged_arrays_in_the_cache_are_computed_again(zipped, cache, file):
    require_images(path := zipped(images := noise(60, 8, 8)), images)
    (entry,) = cache.glob(file)
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    require_images(path, images)


def test_arrays_load_when_the_cache_is_on_a_full_disk(zipped, cache, monkeypatch):
    monkeypatch.setattr(np, "save", save := mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
    require_images(zipped(images := noise(60, 8, 8)), images)
    assert save.called and not [*cache.rglob("*.npy")]
