"""The manual's examples run, its links and file names exist, and it names every key."""

import argparse
import importlib.util
import itertools
import re
import shlex
import shutil
import tomllib
import types
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from safetensors.numpy import save_file

import cudacnn
from benchmarks.torch_networks import resnet
from cudacnn.cli.main import COMMANDS
from cudacnn.config import load_config, recipe_names
from cudacnn.config.json_schema import json_schema
from cudacnn.config.schema import Sections
from cudacnn.convert import convert_config
from cudacnn.layers import LAYER_TYPES, Network
from cudacnn.layers.options import Options
from tests.data.files import idx_bytes
from tests.faults.running import command as command_in_subprocess
from tests.layers import backbones, cases, contract
from tests.tiny import save_photos, stripes

ROOT = Path(__file__).parent.parent
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}
# Their commands need a GPU or Nsight, or have tests of their own.
PAGES_ABOUT_GPUS = {"cuda.md", "testing.md"}

# It has the layer names that the example of parameter groups selects.
SMALL_NETWORK = [
    {"name": "conv1", "type": "Conv", "channels": 8, "kernel": 3, "stride": 2},
    {"name": "bn1", "type": "BatchNorm", "activation": "relu"},
    {"name": "layer1", "type": "BasicBlock", "channels": 8},
    {"name": "layer2", "type": "BasicBlock", "channels": 8},
    {"type": "Pooling", "mode": "average", "global": True},
    {"name": "fc", "type": "SoftMax"},
]
SMALL_BACKBONE = "mobilenetv3_small"


def examples(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def code_spans(page):
    return re.findall("`(.+?)`", re.sub("```.*?```", "", PAGES[page], flags=re.S))


def shell_commands(page):
    """Each as a list of words, with `&&` taken as a line break."""
    lines = "".join(examples("sh", page)).replace(" && ", "\n").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def files(cli, tmp_path, monkeypatch):
    """Tiny versions of the files and downloads that the examples name."""
    for name, count, seed in ("photos", 30, 0), ("digits", 30, 0), ("scans", 30, 0):
        save_photos(tmp_path / name, count, seed)
    for name in "new-photos", "test":
        save_photos(tmp_path / name, 3, 1)
    scans = [(path.stem, path.parent.name) for path in sorted(Path("scans").glob("*/*"))]
    rows = [f"{name},{label},farm {name}\n" for name, label in scans]
    Path("metadata.csv").write_text("".join(["image_id,dx,farm\n", *rows]))
    rows = [f"photos/{label}/{name}.png,{label}\n" for name, label in scans]
    Path("train.csv").write_text("".join(["path,label\n", *rows]))
    config = {"data": {"path": "photos"}, "network": SMALL_NETWORK, "report": False}
    Path("config.yaml").write_text(yaml.safe_dump(config))

    (download := tmp_path / "download").mkdir()
    for split, count in ("train", 60), ("t10k", 10):
        images, labels = stripes(count, count, (28, 28))[0], np.arange(count, dtype=np.uint8) % 10
        (download / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (download / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    monkeypatch.setattr("cudacnn.data.inventory.fetch", lambda name: download)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves random weights for any backbone."""

    def weights(model):
        if not (path := tmp_path / f"{model.settings().recipe}.safetensors").exists():
            network = Network(load_config(path.stem).layers, (1, 32, 32, 3), 10)
            shapes = {name: parameter.shape for name, parameter in network.parameters.items()}
            save_file({k: np.float32(v) for k, v in backbones.weights(shapes).items()}, path)
        return path

    monkeypatch.setattr("cudacnn.config.hub.HubModel.weights", weights)


def save_cuda_cnn_files():
    config = Path(shutil.copy(ROOT / "tests/convert/mnist.txt", "MnistConfig.txt"))
    count = convert_config(config, Path("unwritten.yaml")).network.parameter_count
    Path("Result").mkdir()
    Path("Result/checkPoint.txt").write_text("0.001 " * count)


def shrunk(words):
    """The same command, on less data and for one epoch."""
    if words[0] not in ("check", "train", "sweep") or "--resume" in words:
        return words
    smaller = ["train.epochs=1"]
    if words[1] == "quickstart":
        smaller += ["data.dataset=fashion-mnist"]
    if words[1] == "finetune":
        smaller += ["data.size=32"]
        if not any(word.startswith(("network=", "train.weights=")) for word in words):
            smaller += [f"network={SMALL_BACKBONE}"]
    return [*words, *smaller]


def check_extras(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [extras] = re.findall(r" \.(?:\[(.*)\]|$)", " ".join(words))
    assert set(filter(None, extras.split(","))) <= project["optional-dependencies"].keys()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples("sh", page) and page not in PAGES_ABOUT_GPUS]
)
def test_shell_examples_run(page, cli, files, hub, monkeypatch):
    if page == "converting.md":
        save_cuda_cnn_files()
    for words in shell_commands(page):
        match words:
            case ["cudacnn", *arguments, ">", file]:
                Path(file).write_text(cli(*arguments).stdout)
            case ["cudacnn", *arguments]:
                cli(*shrunk(arguments))
            case ["mpiexec", "-n", _, "cudacnn", *arguments]:
                command_in_subprocess(*shrunk(arguments), ranks=2)
            case [variable, "srun", *_, "sh", "-c", script]:
                monkeypatch.setenv(*variable.split("="))
                for name, value in ("SLURM_PROCID", "1"), ("SLURM_STEP_NUM_TASKS", "4"):
                    monkeypatch.setenv(name, value)
                cli(*shrunk(shlex.split(script.replace("$SLURM_PROCID", "1"))[1:]))
            case ["pip", "install", *_]:
                check_extras(words)
            case _:  # the rest of the README's test command, which CI runs
                assert shlex.join(words) in (ROOT / ".ci/run").read_text("utf-8")
        for option, output in itertools.pairwise(words):
            if option in ("--csv", "--report", "--explain", ">"):
                assert Path(output).exists()


def test_ci_runs_the_readmes_test_command():
    [command] = [block.strip() for block in examples("sh", "README.md") if "pytest" in block]
    install, _, test = command.rpartition(" && ")
    lines = (ROOT / ".ci/run").read_text("utf-8").replace(" --quiet", "").splitlines()
    assert install in lines and lines[-1] == test


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=page) for page in PAGES for text in examples("yaml", page)],
)
def test_yaml_examples_train(text, cli, files):
    given = yaml.safe_load(text)
    needed = {"data": {"path": "photos", "size": 32}, "network": SMALL_NETWORK}
    missing = {key: value for key, value in needed.items() if not {key, "extends"} & given.keys()}
    Path("example.yaml").write_text(text + (yaml.safe_dump(missing) if missing else ""))
    smaller = {"quickstart": ["data.dataset=fashion-mnist"], "mnist": ["data.size=28"]}
    overrides = smaller.get(given.get("extends"), [])
    cli("train", "example.yaml", "train.epochs=1", "report=false", *overrides)
    assert Path("Result/example/last.safetensors").exists()


def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = examples("python", "python.md")
    exec(code, names := {})
    assert capsys.readouterr().out.startswith(names["answer"].label)


def test_exported_weights_load_into_a_pytorch_resnet(files):
    """The timm example, with our ResNet in timm's place. tests/layers checks timm's own names."""

    def create_model(name, num_classes):
        network = resnet(int(name.removeprefix("resnet")))
        network.fc = torch.nn.Linear(network.fc.in_features, num_classes)
        return network

    data = {"images": stripes(20, 0, (32, 32, 3))[0], "labels": np.arange(20) % 5}
    run = cudacnn.train("config.yaml", {"network": "resnet18", "train.epochs": 1}, **data)
    cudacnn.load(run).export("weights.safetensors")
    [code] = examples("py", "export.md")
    timm = types.SimpleNamespace(create_model=create_model)
    exec(code, names := {"timm": timm, "safetensors": safetensors})
    assert names["network"].fc.bias.equal(
        safetensors.torch.load_file("weights.safetensors")["fc.bias"]
    )


def test_the_new_layer_meets_the_contract(monkeypatch):
    layer, row = examples("python", "adding-a-layer.md")
    monkeypatch.setitem(LAYER_TYPES, "GLU", None)  # so that it is removed afterwards
    exec(layer, {"__name__": __name__})
    exec(row, {"CASES": (added := {}), "Case": cases.Case, "F": F})
    [case] = added.values()
    assert json_schema()["$defs"]["GLU"]["description"]
    contract.check_against_pytorch(case)
    contract.check_against_finite_differences(case)


def keys_of(model):
    for name, field in model.model_fields.items():
        yield field.alias or name
        kinds = [field.annotation]
        for kind in kinds:
            kinds += typing.get_args(kind)
            if isinstance(kind, type) and issubclass(kind, Options):
                yield from keys_of(kind)


def test_every_key_command_and_recipe_is_documented():
    def words(*pages):
        spans = " ".join(span for page in pages for span in code_spans(page))
        return set(re.findall(r"[\w-]+", spans))

    assert set(keys_of(Sections)) <= words("config.md", "data.md")
    layer_keys = {key for layer in LAYER_TYPES.values() for key in keys_of(layer)}
    assert layer_keys | set(LAYER_TYPES) <= words("layers.md")
    assert set(recipe_names()) <= words("results.md")
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"cudacnn.cli.{name}").add_arguments(parser)
        options = re.findall(r"--[\w-]+", parser.format_usage())
        assert {name, *options} <= words("commands.md", "converting.md")


@pytest.mark.parametrize("page", PAGES)
def test_every_key_that_a_page_names_exists(page):
    text = " ".join([*code_spans(page), *examples("sh", page)])
    for section, key in re.findall(r"(?<![\w./])(data|train|augment|vote)\.(\w+)", text):
        # converting.md names two layers `data.NAME`, and file names have dots too.
        if key not in ("csv", "txt", "first_channel", "repeated"):
            assert key in Sections.model_fields[section].annotation.model_fields


@pytest.mark.parametrize("path", PATHS, ids=PAGES)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[path.name]):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", PAGES[linked.name], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((?:docs/)?([\w-]+\.md)", PAGES["README.md"]))
    assert linked == PAGES.keys() - {"README.md"}


def test_source_files_and_modules_exist():
    """A page may give only the end of a source file's path."""
    folders = "benchmarks", "configs", "cudacnn", "kernels", "layers", "tests"
    sources = [path.as_posix() for name in folders for path in (ROOT / name).rglob("*.*")]
    for span in itertools.chain(*map(code_spans, PAGES)):
        if re.fullmatch(r"[\w/]+\.(py|cu|cuh)", span):
            assert any(source.endswith(f"/{span}") for source in sources), span
        elif re.fullmatch(rf"({'|'.join(folders)})/[\w/]+/", span):
            assert (ROOT / span).is_dir(), span
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", "".join(PAGES.values())):
        assert importlib.util.find_spec(module), module
