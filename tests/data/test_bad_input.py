import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudacnn.errors import InputError
from tests.data.files import cifar_bytes, load, noise, save_folder, save_idx, save_photo

CAPPED_LOAD = """
import resource, sys
from cudacnn.data.options import DataOptions
from cudacnn.data.load import load_dataset
from cudacnn.errors import InputError
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for path in sys.argv[1:]:
    try:
        load_dataset(DataOptions(path=path))
    except InputError as error:
        print(error)
"""


def test_huge_declared_sizes_are_refused_under_a_memory_cap(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    huge = save_idx(tmp_path / "huge")
    (huge / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, *[2**31] * 3))
    bomb = save_idx(tmp_path / "bomb", zipped=True)
    header = gzip.compress(struct.pack(">4I", 0x803, 2048, 1024, 1024))
    (bomb / "train-images-idx3-ubyte.gz").write_bytes(header + gzip.compress(bytes(2**20)) * 2048)
    claim = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (2**20, 1024, 1024)}
    np.lib.format.write_array_header_1_0(claim, fields)
    with zipfile.ZipFile(tmp_path / "claim.npz", "w") as archive:
        archive.writestr("train_images.npy", claim.getvalue())
        archive.writestr("train_labels.npy", b"")
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("train_images.npy", claim.getvalue())
        archive.writestr("train_labels.npy", b"")
        archive.infolist()[0].file_size = 2**31 - 1
    photo = save_photo(tmp_path / "photos/a/0.png", noise(1, 1, 3))
    png = bytearray(photo.read_bytes())
    png[16:24] = struct.pack(">2I", 30_000, 30_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    photo.write_bytes(png)
    expected = {
        "huge": "the limit is",
        "bomb": "200 to 1",
        "claim.npz": "holds less",
        "bomb.npz": "200 to 1",
        "photos": "120,000,000 pixels",
    }
    command = [sys.executable, "-c", CAPPED_LOAD, *(tmp_path / name for name in expected)]
    lines = subprocess.check_output(command, text=True).splitlines()
    for line, message in zip(lines, expected.values(), strict=True):
        assert message in line


def write_sample(folder, kind):
    """The path to load, and the file to damage."""
    arrays = {"train_images": noise(4, 2, 2) / 255, "train_labels": [0, 1, 0, 1]}
    arrays |= {"train_weights": np.ones(4), "classes": ["a", "b"]}
    if kind in ("idx", "gz"):
        return folder, min(save_idx(folder, kind == "gz").glob("train-*"))
    if kind in ("savez", "savez_compressed"):
        getattr(np, kind)(folder / "a.npz", **arrays)
        return folder, folder / "a.npz"
    if kind == "cifar":
        (folder / "data_batch_1.bin").write_bytes(cifar_bytes(noise(2, 32, 32, 3), [0, 1]))
        return folder, folder / "data_batch_1.bin"
    save_folder(folder, {"a": 1, "b": 1})
    if kind == "csv":
        rows = 'path,label,sample_weight,split\na/0.png,a,1,\n"b/0.png",b,2,train'
        (folder / "a.csv").write_text(rows)
        return folder / "a.csv", folder / "a.csv"
    return folder, save_photo(folder / f"a/1.{kind}", noise(4, 4, 3))


@pytest.mark.parametrize(
    "kind", ["idx", "gz", "savez", "savez_compressed", "cifar", "csv", "png", "jpg", "tiff", "bmp"]
)
def test_mutated_files_give_a_result_or_a_clear_error(tmp_path, kind):
    path, victim = write_sample(tmp_path, kind)
    clean = victim.read_bytes()
    edit = st.tuples(st.integers(0, len(clean)), st.integers(0, 3), st.binary(max_size=3))

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(edit, min_size=1, max_size=3))
    def check(edits):
        content = bytearray(clean)
        for at, length, replacement in edits:
            content[at : at + length] = replacement
        victim.write_bytes(content)
        try:
            data = load(path, size=4)
        except InputError as error:
            assert str(error)
        else:
            assert data.train.labels.max() < len(data.classes)
            assert np.isfinite(data.preprocessing.std).all()

    check()
