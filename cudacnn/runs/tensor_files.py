"""Reads and writes safetensors files without copying each tensor, as the library would."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cudacnn.data.parallel import parallel_map
from cudacnn.errors import InputError
from cudacnn.kernels.host import free_bytes

LENGTH_BYTES = ALIGNMENT = 8  # the header's length comes first, and tensors start aligned
DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}
HASHED_AT_ONCE = 4 << 20  # bytes; smaller tasks would cost more to hand out than to do


def file_pieces(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> list[memoryview]:
    """A file's header, and then views of its tensors."""
    codes = {name: code for code, name in DTYPES.items()}
    header: dict[str, object] = {"__metadata__": metadata}
    names, end = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), 0
    for name in names:
        array = arrays[name]
        offsets = [end, end := end + array.nbytes]
        dtype = codes[array.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    start = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return [memoryview(start), *(bytes_of(arrays[name]) for name in names)]


def read_tensors(path: Path, mapped: bool = False) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata, and views of a copy of the file. One that never changes may be `mapped`."""
    with opened(path, copies=2):  # the weights are copied again on their way to the device
        content = np.asarray(np.memmap(path, mode="r")) if mapped else np.fromfile(path, np.uint8)
        start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES].data, "little")
        header = json.loads(content[LENGTH_BYTES:start].tobytes())
        metadata = header.pop("__metadata__", None) or {}
        if any(entry["dtype"] == "BF16" for entry in header.values()):
            import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16, and is slow to import)
        return metadata, {
            name: content[start:][slice(*entry["data_offsets"])]
            .view(DTYPES.get(entry["dtype"], entry["dtype"]))
            .reshape(entry["shape"])
            for name, entry in header.items()
        }


@contextlib.contextmanager
def opened(path: Path, copies: int = 0) -> Iterator[safetensors.safe_open]:
    """Opens a file of which that many copies must fit in memory, or raises InputError.

    The library refuses a header of over 100 MB, or one that does not describe the whole file.
    """
    try:
        if copies * path.stat().st_size > free_bytes():
            raise InputError(f"{path} is too large for the memory that is free")
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        if path.suffix.lower() == ".onnx":
            raise InputError(f"{path} is an ONNX file; this needs a run or a checkpoint") from None
        raise InputError(f"{path} is truncated, damaged or not a checkpoint ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def json_fields(metadata: Mapping[str, str], keys: Iterable[str]) -> dict[str, Any]:
    """Parses the values of those keys that the metadata has."""
    return {key: json.loads(metadata[key]) for key in keys if key in metadata}


def bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def tensor_digests(arrays: Sequence[np.ndarray]) -> bytes:
    """The SHA-256 of each array's bytes, end to end. Every core shares the work."""

    def digests(positions: np.ndarray) -> bytes:
        return b"".join(hashlib.sha256(bytes_of(arrays[at])).digest() for at in positions)

    tasks = np.cumsum([array.nbytes for array in arrays]) // HASHED_AT_ONCE
    groups = np.split(np.arange(len(arrays)), np.flatnonzero(np.diff(tasks)) + 1)
    return b"".join(parallel_map(digests, groups))
