"""The manual's examples run, and it names every key."""

import argparse
import importlib
import re
import shlex
import typing
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file

from benchmarks.torch_networks import resnet
from cudacnn.cli.main import COMMANDS
from cudacnn.config import parse_config, recipe_names
from cudacnn.config.schema import Sections
from cudacnn.layers import LAYER_TYPES, Network
from cudacnn.layers.options import Options
from tests.layers import cases, contract
from tests.tiny import save_photos

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def examples(language, *pages):
    return [
        text
        for page in pages
        for text in re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)
    ]


def keys_of(model):
    for name, field in model.model_fields.items():
        yield field.alias or name
        kinds = [field.annotation]
        for kind in kinds:
            kinds += typing.get_args(kind)
            if isinstance(kind, type) and issubclass(kind, Options):
                yield from keys_of(kind)


@pytest.mark.parametrize(
    "text", examples("yaml", *sorted(PAGES)), ids=lambda text: text.split(":")[0]
)
def test_yaml_examples_are_valid(text):
    missing = {"data": "data: {}\n", "network": "network: resnet18\n"}
    text += "".join(line for key, line in missing.items() if key not in yaml.safe_load(text))
    assert Network(parse_config(text).layers, (1, 24, 24, 3), 10).parameter_count > 0


def test_every_key_command_and_recipe_is_documented():
    def words(*pages):
        return {
            word
            for page in pages
            for code in re.findall("`(.+?)`", PAGES[page])
            for word in re.findall(r"[\w-]+", code)
        }

    assert set(keys_of(Sections)) <= words("config.md", "data.md")
    assert {key for layer in LAYER_TYPES.values() for key in keys_of(layer)} | set(
        LAYER_TYPES
    ) <= words("layers.md")
    assert set(recipe_names()) <= words("results.md")
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"cudacnn.cli.{name}").add_arguments(parser)
        assert {name, *re.findall(r"--[\w-]+", parser.format_usage())} <= words(
            "commands.md", "converting.md"
        )


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[page]):
        path = (ROOT if page == "README.md" else ROOT / "docs") / target
        assert path.exists()
        if anchor:
            assert anchor in [
                h.lower().replace(" ", "-") for h in re.findall("#+ (.*)", PAGES[path.name])
            ]


def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = examples("python", "python.md")
    exec(code, names := {})
    assert capsys.readouterr().out.startswith(names["answer"].label)


def test_the_new_layer_meets_the_contract(monkeypatch):
    layer, row = examples("python", "adding-a-layer.md")
    monkeypatch.setitem(LAYER_TYPES, "GLU", None)  # so that it is removed afterwards
    exec(layer, {"__name__": __name__})
    case = eval(row, {"Case": cases.Case, "F": F})
    contract.check_against_pytorch(case)
    contract.check_against_finite_differences(case)


def test_the_photo_guide(cli, tmp_path):
    """With small pictures, few steps and weights from a file, so that it needs no download."""
    save_photos(tmp_path / "photos", 30, 0)
    save_photos(tmp_path / "new-photos", 3, 1)
    torch.manual_seed(0)
    save_file(resnet(18).state_dict(), tmp_path / "resnet.safetensors")
    quick = ["data.size=48", "train.epochs=1", "train.weights=resnet.safetensors"]
    for line in "".join(examples("sh", "photos.md")).splitlines():
        _, command, model, *rest = shlex.split(line)
        cli(command, model, *quick * (command in ("check", "train")), *rest)
    assert onnx.load("model.onnx").graph.output[0].name == "probabilities"
    assert Path("answers.csv").exists() and Path("Result/finetune-2/report.html").exists()
