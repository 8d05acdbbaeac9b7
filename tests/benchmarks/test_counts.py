"""The counting tool's figures, against what can be worked out by hand."""

import json
import re
from types import SimpleNamespace

import pytest
from msgspec.structs import asdict, replace

from benchmarks.counts import fit
from benchmarks.counts.__main__ import main
from benchmarks.counts.cards import CARDS
from benchmarks.counts.convolutions import Convolution
from benchmarks.counts.cubins import Cubin, Sass, flops_of, issue_cycles
from benchmarks.counts.model import Constants, Launches, step_ms
from benchmarks.counts.profiles import Record, describe, longest_chain
from benchmarks.counts.work import POOLED_INSTRUCTIONS, depthwise_step
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.survey import H100
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.layers.plan.fusion.pooled import fuse_pooled_convs
from tests.engines import step_of
from tests.kernels.convolutions import Layer, as_trained
from tests.kernels.pooled import conv_and_pool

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
        assert 0.99 <= row["floors"]["math"] / 1e6 * peak / LAYER_FLOPS < 2.5  # tiles add padding
        assert row["floor"] == max(row["floors"].values()) < row["estimate"]
        assert row["floors"]["L2"] > 0


def test_compiled_counts(counted):
    pytest.importorskip("cuda.bindings.nvrtc")
    counts = counted("2x8x16:type: Conv, kernel: 1", "--sass", "--compile", "--card", "3060")
    assert counts["compile_seconds"] > 0
    for row in counts["launches"]:
        assert 16 <= row["notes"]["registers"] <= 255 and row["floors"]["issue"] > 0


@pytest.mark.parametrize("kernel, stride", [(5, 1), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_the_depthwise_kernels_have_the_instructions_that_the_model_counts(kernel, stride):
    pytest.importorskip("cuda.bindings.nvrtc")
    layer = Layer(8, 28, 32, 32, kernel, stride, kernel // 2, groups=32)
    tasks = lower(as_trained(layer), H100)
    records = [record for record in describe("", tasks, H100).launches if record.flops]
    for record, task in zip(records, tasks, strict=True):
        loop = Cubin.of(Variant.of(task.calls[0]), 90).sass(record.kernel).main_loop()
        counted = sum(depthwise_step(record.defines, Convolution.parse(record.conv)))
        # Below the image, fprop and dgrad take another branch of the loop, which slides the window.
        window = record.defines["TILE_H"] * record.defines["TILE_W"]
        branch = 0 if record.kernel.startswith("wgrad") else window
        assert counted + branch == pytest.approx(loop.total(), rel=0.08)


@pytest.mark.parametrize("inputs", [32, pytest.param(64, marks=pytest.mark.slow)])
def test_the_pooled_kernels_have_the_instructions_that_the_model_counts(inputs):
    pytest.importorskip("cuda.bindings.nvrtc")
    for task in lower(fuse_pooled_convs(conv_and_pool((24, 24), inputs)), H100):
        launch = task.calls[0]
        sass = Cubin.of(Variant.of(launch), 90).sass(launch.kernel)
        [loop] = sass.loops
        found = sass.instructions.total() - loop.total(), loop.total()
        assert POOLED_INSTRUCTIONS[launch.kernel, inputs] == pytest.approx(found, rel=0.08)


def test_a_convolution_is_read_back_from_its_name():
    dense = Convolution("dgrad", 8, (14, 12), 32, 64, (5, 3), (2, 2), (1, 1), 1)
    for conv in dense, dense._replace(groups=32):
        assert Convolution.parse(str(conv)) == conv
    assert (dense.output_plane, dense.destination, dense.phases) == ((6, 6), (14, 12, 32), 4)


def test_an_unknown_kernel_costs_its_bytes_or_its_flops():
    def microseconds(**counts):
        record = Record("new", "y", "NewOp", "", grid=(1320,), **counts)
        constants = Constants(streaming_memory=0.5, issue=0.25)
        return Launches([record], CARDS["h100"]).alone(constants)[0]

    assert microseconds(flops=0, bytes=335e8) == pytest.approx(2e4, rel=0.01)
    assert microseconds(flops=62e10, bytes=0) == pytest.approx(4e4, rel=0.01)


def test_a_fit_recovers_the_constants_that_made_the_profiles(tmp_path, capsys):
    card, truth = CARDS["h100"], Constants(memory=0.6, mma_sync=0.5, latency_us=4, events_us=2)
    for name in "mnist", "nin", "speedrun", "resnet18":
        step = describe(name, lower(step_of(name), card.target("mma")), card.target("mma"))
        times = Launches(step.launches, card).alone(truth) + truth.events_us
        timed = [replace(each, us=us) for each, us in zip(step.launches, times, strict=True)]
        replace(step, launches=timed, ms=step_ms(step, card, truth)).save(tmp_path)
    fit.main([str(tmp_path)])
    rows, brace, rest = capsys.readouterr().out.partition("{")
    errors = re.findall(r"([+-][\d.]+)%", rows)
    assert len(errors) == 4 and all(abs(float(error)) < 10 for error in errors)
    assert json.loads(brace + rest)["constants"] == pytest.approx(asdict(truth), rel=0.1)


def test_a_recipe_on_an_idle_gpu(capsys):
    main(["quickstart", "train.epochs=1", "--host", "--launches"])
    text = capsys.readouterr().out
    assert "not timings" in text and "µs in the training thread" in text
