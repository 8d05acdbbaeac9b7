"""Each kernel's opening comment gives its layout and threads, and exactly the defines it gets."""

import re

import pytest

from cudacnn.kernels.cuda.launch import Launch, calls
from cudacnn.kernels.cuda.runtime.compiler import SOURCES, Variant
from tests.kernels.catalogue import every_kind_of_operation
from tests.kernels.harness import TARGETS

# A line of a "Defines:" block is three spaces, then names separated by commas, then their meaning.
DEFINES_LINE = re.compile(r"^//   ([A-Z]\w*(?:, [A-Z]\w*)*)  ", re.MULTILINE)
FILES = sorted(path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.cu"))


def opening_comment(text):
    return re.match(r"(//.*\n)*", text)[0]


def documented_defines(text):
    _, _, block = opening_comment(text).partition("// Defines:\n")
    return {name for names in DEFINES_LINE.findall(block) for name in names.split(", ")}


@pytest.fixture(scope="module")
def launches():
    hopper = [target for target in TARGETS if target.capability == 90]
    planned = (calls(op, target) for op in every_kind_of_operation() for target in hopper)
    return [call for group in planned for call in group if isinstance(call, Launch)]


@pytest.mark.parametrize("file", FILES)
def test_each_kernel_begins_by_waiting_for_its_predecessors(file):
    first_lines = re.findall(r"__global__[^{]*\{\s*(.*)", (SOURCES / file).read_text())
    assert set(first_lines) == {"wait_for_predecessors();"}


@pytest.mark.parametrize("file", FILES)
def test_the_opening_comment_is_complete(file, launches):
    comment = opening_comment((SOURCES / file).read_text())
    assert all(f"\n// {part}:" in comment for part in ("Layout", "Threads", "Defines"))

    own = [launch for launch in launches if launch.file == file]
    assert own, "add an operation that launches this file to tests/kernels/catalogue.py"
    documented = set().union(*map(documented_defines, Variant.of(own[0]).sources().values()))
    for launch in own:
        assert set(launch.defines) == documented
