import numpy as np
import pytest

from cudacnn.config import load_config
from cudacnn.convert import convert_config
from tests.convert.samples import HERE, MNIST, chain, convert, cudacnn


def converted(folder, content, *options):
    assert convert(folder, content, *options) == 0
    return load_config(folder / "new.yaml")


@pytest.mark.parametrize(
    ("sample", "dataset", "parameters"),
    [
        ("mnist", "mnist", 582_026),
        ("cifar10", "cifar10", 5_077_898),
        ("cifar10_early", "cifar10", 2432 + 1056 + 102_528 + 16_512 + 147_584 + 11_530),
    ],
)
def test_the_originals_networks(sample, dataset, parameters, tmp_path):
    conversion = convert_config(HERE / f"{sample}.txt", tmp_path / "new.yaml")
    assert conversion.config.data.dataset == dataset
    assert conversion.network.parameter_count == parameters
    notes = "\n".join(conversion.notes)
    assert f"{dataset}, inferred" in notes and "unknown" not in notes
    assert ("apparent intent" in notes) == (sample == "cifar10_early")


def test_a_layer_is_one_plain_line_and_units_are_ours(tmp_path):
    config = converted(tmp_path, MNIST)
    lines = (tmp_path / "new.yaml").read_text().splitlines()
    assert "  - {name: pooling1, type: Pooling, size: 2}" in lines
    assert "augment: {scale: 0.12, rotate: 12, elastic: 13.6, fill: black}" in lines
    assert (config.train.weight_decay, config.layers[4].weight_decay) == (1e-6, 1e-8)
    assert (config.vote.mode, config.vote.every) == ("hard", 0)
    assert config.vote.views == "combinations"


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ("SCALE = 0.9; ROTATION = 0.9; DISTORTION = 0.09; WHITE_NOISE = 0.009;", {}),
        ("SCALE = 0.5; ROTATION = 1;", {"scale": 0.005, "rotate": 1, "fill": "black"}),
        ("DISTORTION = -0.1;", {"elastic": 0.4, "fill": "black"}),
        ("WHITE_NOISE = 0.31;", {"noise": 0.5}),
        ("HORIZONTAL = true; CROP = 4;", {"flip": True, "crop": 4}),
        ("HORIZONTAL = 1;", {}),
    ],
)
def test_augmentation_and_its_thresholds(top, expected, tmp_path):
    augment = converted(tmp_path, chain(top=f"CHANNELS = 1; {top}")).augment
    assert augment.model_dump(exclude_unset=True) == expected


CIFAR = (HERE / "cifar10.txt").read_bytes()
SWAPPED = CIFAR.replace(
    b"INPUT = branchlayer1; SUBINPUT = b1a;", b"SUBINPUT=b1a;INPUT=branchlayer1;"
)
SAVED = {
    "windows": b"\xef\xbb\xbf" + CIFAR.replace(b"\n", b"\r\n"),
    "gbk": "# 卷积层 [\n丂乚; #".encode("gbk") + CIFAR,
    "latin-1": CIFAR.replace(b"CROP = 8", "CROP = # côté é# 8".encode("latin-1")),
    "no last semicolon": CIFAR.replace(b";\n]", b"\n]"),
    "one line": b"".join(CIFAR.split()),
    "subinput first": SWAPPED,
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(way, tmp_path):
    assert SAVED[way] != CIFAR
    assert convert(tmp_path, CIFAR) == convert(tmp_path, SAVED[way], name="saved") == 0
    assert (tmp_path / "saved.yaml").read_text() == (tmp_path / "new.yaml").read_text()


def test_what_the_original_ignored_is_named(tmp_path, capsys):
    text = MNIST.replace("SKIP = 2;", "SKIP = 2; STRIDE = 3;", 1).replace("NL_LRELU", "NL_ELU")
    assert converted(tmp_path, text).layers[0].activation == "identity"
    printed = capsys.readouterr().out
    assert "old.txt:25: layer `pooling1`: `STRIDE` is unknown" in printed and "`NL_ELU`" in printed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("CROP = 0;", "CROP = 0", ":8: a `;` is missing after `CROP = 0`"),
        ("CROP = 0;", "CROP = 0; # none", ":8: a comment is left open"),
        ("CROP = 0;", "CROP: 0;", ":8: expected `KEY = value;`"),
        ("CROP = 0;", "CROP = 0; CROP = 2;", ":8: `CROP` already has another value"),
        ("CROP = 0;", "CROP = 28;", ":8: a `CROP` of 28 leaves nothing"),
        ("CHANNELS = 1;", "", ": `CHANNELS` is missing"),
        ("SCALE = 12.0", "SCALE = 12,5", ":9: `SCALE` must be a number, not `12,5`"),
        ("data;]", "data;", ":17: this layer's `[` is never closed"),
        ("data;]", "data;]]", ":17: this `]` closes no layer"),
        ("CONVCFM", "CONVCMF", ":19: layer `conv1`: unknown layer type `CONVCMF`; did you mean"),
        ("KERNEL_SIZE", "KERNAL_SIZE", ":20: layer `conv1`: `KERNEL_SIZE` is missing; is `KERNAL"),
        (
            "KERNEL_SIZE = 5",
            "KERNEL_SIZE = 2.5",
            ":20: layer `conv1`: `KERNEL_SIZE` must be a whole",
        ),
        ("KERNEL_SIZE = 5", "KERNEL_SIZE = 29", ":20: layer `conv1`: a kernel of 29 does not fit"),
        ("SKIP = 2", "SKIP = 0", ":25: layer `pooling1`: `SKIP` must be at least 1"),
        ("INPUT = conv1", "INPUT = conv2", ":24: layer `pooling1`: no layer above it is called"),
        ("INPUT = conv2", "INPUT = pooling1", ":27: layer `conv2`: its output is unused"),
        ("NAME = conv2", "NAME = conv1", ":28: layer `conv1`: the name is already taken"),
        ("RATE = 0.5", "RATE = 1", ":38: layer `fc1`: `DROPOUT_RATE` must be under 1"),
        pytest.param("CROP", " " * 2**20, ": the file may be at most 1 MiB", id="large"),
        pytest.param(MNIST, "", ": a CUDA-CNN config needs 2 to", id="empty"),
    ],
)
def test_an_error_gets_one_message(old, new, message, tmp_path, capsys):
    assert convert(tmp_path, MNIST.replace(old, new, 1)) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert f"old.txt{message}" in line
    assert not (tmp_path / "new.yaml").exists()


def test_errors_in_the_connections(tmp_path, capsys):
    dense = "LAYER = FC; NUM_FULLCONNECT_NEURONS = 4; DROPOUT_RATE = 0; WEIGHT_DECAY = 0;"
    assert convert(tmp_path, chain(dense, "LAYER = POOLING; SIZE = 2; SKIP = 2;")) == 2
    assert convert(tmp_path, CIFAR.replace(b"SUBINPUT = b1b", b"SUBINPUT = b2b")) == 2
    errors = capsys.readouterr().err
    assert "`l0` gives a vector" in errors and "no output `b2b`; did you mean `b1b`?" in errors


def test_nothing_is_overwritten(tmp_path):
    for name in "new.yaml", "other.safetensors":
        (tmp_path / name).write_text("mine")
    (weights := tmp_path / "checkPoint.txt").write_text("0 " * 7850)
    assert convert(tmp_path, chain()) == 2
    assert convert(tmp_path, chain(), "--checkpoint", weights, name="other") == 2
    assert cudacnn("convert", tmp_path / "old.txt", tmp_path / "old.txt") == 2
    assert {(tmp_path / name).read_text() for name in ("new.yaml", "other.safetensors")} == {"mine"}
    assert (tmp_path / "old.txt").read_text() == chain()


def test_the_data_gives_the_size_and_the_classes(tmp_path, capsys):
    images = np.random.default_rng(0).integers(0, 256, (30, 9, 12), np.uint8)
    np.savez(tmp_path / "own.npz", train_images=images, train_labels=np.arange(30) % 3)
    data = converted(tmp_path, chain(), "--data", tmp_path / "own.npz").data
    assert (data.path, data.size) == (str(tmp_path / "own.npz"), [9, 12])
    assert "the data's 3 classes replace its 10" in capsys.readouterr().out


def test_an_unknown_data_set_is_left_to_the_user(tmp_path, capsys):
    assert converted(tmp_path, MNIST.replace("CLASSES = 10", "CLASSES = 7")).data.dataset is None
    assert "train with data.path=" in capsys.readouterr().out
