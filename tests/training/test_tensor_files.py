"""Our reader and writer agree with the safetensors library."""

import numpy as np
import safetensors.numpy

from cudacnn.runs import tensor_files

ARRAYS = {
    "odd bytes": np.arange(3, dtype=np.uint8),
    "flags": np.eye(3, dtype=bool),
    "transposed é": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "half": np.ones(5, np.float16),
    "scalar": np.array(-7, np.int64),
    "empty": np.zeros((0, 32), np.uint64),
}


def assert_equal(found):
    assert found.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_the_library_reads_what_we_write():
    assert_equal(safetensors.numpy.load(b"".join(tensor_files.file_pieces({"a": "b"}, ARRAYS))))


def test_we_read_what_the_library_writes_and_keep_no_hold_on_the_file(tmp_path):
    contiguous = {name: array.copy() for name, array in ARRAYS.items()}
    safetensors.numpy.save_file(contiguous, path := tmp_path / "file", {"a": "b"})
    metadata, arrays = tensor_files.read_tensors(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert metadata == {"a": "b"}
    assert_equal(arrays)


def test_digests_do_not_depend_on_how_the_work_is_shared(monkeypatch):
    together = tensor_files.tensor_digests(list(ARRAYS.values()))
    monkeypatch.setattr(tensor_files, "HASHED_AT_ONCE", 4)
    assert tensor_files.tensor_digests(list(ARRAYS.values())) == together
    assert len(together) == 32 * len(ARRAYS)
