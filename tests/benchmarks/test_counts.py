"""The counting tool's figures, against what can be worked out by hand."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.counts.__main__ import main
from benchmarks.counts.cubins import Sass, flops_of, issue_cycles
from benchmarks.counts.floors import longest_chain

LAYER = "64x16x64:type: Conv, kernel: 3, padding: 1"
LAYER_FLOPS = 2 * 64 * 16 * 16 * 64 * 9 * 64
LISTING = """
.text.other:
        /*0000*/                   EXIT ;
.text.kernel:
        /*0000*/                   MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/                   MUFU.RCP R2, R2 ;
.L_x_1:
        /*0020*/                   HMMA.16816.F32.BF16 R4, R8, R12, R4 ;
        /*0030*/                   FFMA R3, R3, R3, R3 ;
        /*0040*/               @P0 BRA `(.L_x_1) ;
        /*0050*/              @!P1 BRA `(.L_x_0) ;
        /*0060*/                   EXIT ;
.L_x_2:
        /*0070*/                   BRA `(.L_x_2);
        /*0080*/                   NOP;
"""


@pytest.fixture
def counted(capsys):
    def run(*words):
        main([*words, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_sass_loops_and_pipes():
    sass = Sass.parse(LISTING, "kernel")
    assert [loop.total() for loop in sass.loops] == [3, 5]
    assert flops_of(sass.main_loop()) == 4096 + 64
    assert (issue_cycles(sass.main_loop()), issue_cycles(sass.longest_loop())) == (3, 8)


def test_the_longest_chain_waits_for_writers_and_for_readers():
    def task(reads, writes, launches):
        return SimpleNamespace(reads=reads, writes=writes, tensors=reads + writes, calls=launches)

    branches = [task("", "a", "1"), task("a", "b", "123"), task("a", "c", "1")]
    assert longest_chain(branches) == 4
    assert longest_chain([*branches, task("c", "d", "1")]) == 4
    assert longest_chain([*branches, task("c", "a", "1")]) == 5


@pytest.mark.parametrize(
    ("override", "peak"),
    [("precision=fp32", 62e12), ("hopper=false", 0.63 * 989e12), ("precision=bf16", 989e12)],
)
def test_a_layer_has_three_passes_whose_floors_follow_from_the_peak(counted, override, peak):
    passes = [row for row in counted(LAYER, f"train.{override}")["launches"] if row["flops"]]
    assert [row["flops"] for row in passes] == [LAYER_FLOPS] * 3
    for row in passes:
        assert 0.99 <= row["seconds"]["math"] * peak / LAYER_FLOPS < 2.5  # tiles add padding
        assert row["floor"] == max(row["seconds"].values()) and row["seconds"]["L2"] > 0


def test_compiled_counts(counted):
    pytest.importorskip("cuda.bindings.nvrtc")
    counts = counted("2x8x16:type: Conv, kernel: 1", "--sass", "--compile", "--card", "3060")
    assert counts["compile_seconds"] > 0
    for row in counts["launches"]:
        assert 16 <= row["notes"]["registers"] <= 255 and row["seconds"]["issue"] > 0


def test_a_recipe_on_an_idle_gpu(capsys):
    main(["quickstart", "train.epochs=1", "--host", "--launches"])
    text = capsys.readouterr().out
    assert "not timings" in text and "µs in the training thread" in text
