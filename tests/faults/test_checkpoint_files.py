"""Damaged checkpoints are named."""

import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudacnn.errors import InputError
from cudacnn.runs.checkpoint import read_checkpoint
from tests.faults.running import ROOT, assert_same_run, capped, command, contents, stop_at

VERSION_1 = ROOT / "tests/fixtures/version1"  # never regenerate: it stands for users' old runs
WHOLE = (VERSION_1 / "stopped.safetensors").read_bytes()
HEADER_END = 8 + int.from_bytes(WHOLE[:8], "little")


def with_tensor(**entry):
    header = json.loads(WHOLE[8:HEADER_END])
    header["head.bias"] |= entry
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + WHOLE[HEADER_END:]


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


DAMAGED = {
    "empty": b"",
    "cut in the header": WHOLE[:100],
    "a byte short": WHOLE[:-1],
    "a byte long": WHOLE + b"\0",
    "a weight": WHOLE[:-1] + bytes([WHOLE[-1] ^ 1]),
    "metadata": WHOLE.replace(b"lr: 0.005", b"lr: 0.006"),
    "a later version": WHOLE.replace(b'"format_version":"1"', b'"format_version":"9"'),
    "another type": with_tensor(dtype="I32"),
    "a type that NumPy lacks": with_tensor(dtype="BF16", shape=[6]),
    "too many axes": with_tensor(shape=[3] + [1] * 99),
    "huge header": struct.pack("<Q", 2**60) + WHOLE[8:],
    "huge tensor": with_tensor(shape=[2**40], data_offsets=[0, 2**42]),
    "pickle": pickle.dumps(Bomb()),
}


@pytest.mark.parametrize("verb", ["train --resume", "test"])
@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_is_named(cli, damage, verb):
    Path("bad.safetensors").write_bytes(DAMAGED[damage])
    assert "bad.safetensors" in cli(*verb.split(), "bad.safetensors", status=2).stderr
    assert list(contents(".")) == [Path("bad.safetensors")]


@pytest.mark.parametrize("holds", [0, 2**33], ids=["claimed", "in a sparse file"])
def test_a_huge_tensor_is_refused_under_a_memory_cap(cli, holds):
    header = json.dumps({"x": {"dtype": "U8", "shape": [2**33], "data_offsets": [0, 2**33]}})
    with Path("bad.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(file.tell() + holds)
    cap = capped("DATA", 2**30)
    refusal = command("train", "--resume", "bad.safetensors", prelude=cap, status=2)
    assert "bad.safetensors" in refusal.stderr


def test_a_damaged_last_points_to_the_best(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "--output", "run")
    Path("run/last.safetensors").write_bytes(b"lost")
    refusal = cli("train", "--resume", "run", status=2).stderr
    assert "run/last.safetensors" in refusal and "resume from run/best.safetensors" in refusal
    cli("train", "--resume", "run/best.safetensors")
    assert_same_run("run", unbroken)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    start=st.integers(0, HEADER_END) | st.integers(0, len(WHOLE)),
    removed=st.none() | st.integers(0, 4),
    inserted=st.binary(max_size=4) | st.text('0123456789"{}[],: ', max_size=2).map(str.encode),
)
def test_a_mutation_is_refused_or_changes_nothing(tmp_path_factory, start, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "mutant.safetensors"
    end = start + (len(inserted) if removed is None else removed)
    path.write_bytes(WHOLE[:start] + inserted + WHOLE[end:])
    try:
        mutant = read_checkpoint(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        whole = read_checkpoint(VERSION_1 / "stopped.safetensors")
        assert mutant.record == whole.record
        np.testing.assert_equal(mutant.arrays, whole.arrays)
