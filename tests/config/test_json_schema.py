import json
import re
from pathlib import Path

import jsonschema
import pytest

from cudacnn.config import find_config, load_config, recipe_names
from cudacnn.config.document import parse
from cudacnn.config.json_schema import json_schema
from cudacnn.layers import LAYER_TYPES


@pytest.fixture(scope="module")
def errors_in():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(json_schema())))
    validator.check_schema(validator.schema)
    # Editors read YAML 1.2, as our parser does; PyYAML would take 1e-3 for text.
    return lambda text: [error.message for error in validator.iter_errors(parse(text, "").plain())]


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_is_valid(errors_in, name):
    assert errors_in(find_config(name).read_text()) == []


def test_resolved_and_partial_configs_are_valid(errors_in):
    assert errors_in(load_config("cifar10-fast").to_yaml()) == []
    partial = "extends: mnist\nnetwork: {conv1: {kernel: 3}}\naugment: null\ntrain: {metric: null}"
    assert errors_in(partial) == []


def rows_of(page):
    """Each key of the page's tables, with its last cell. Links are reduced to their text."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    for line in re.sub(r"\[([^][]+)\]\([^)]+\)", r"\1", text).splitlines():
        if line.startswith("| "):
            keys, *_, meaning = map(str.strip, line.strip("|").split("|"))
            yield from ((key, meaning) for key in re.findall(r"`(\w+)`", keys))


def test_the_manuals_row_for_each_key_starts_with_its_description():
    schema = json_schema()
    sections = "DataOptions", "TrainOptions", "Group", "AugmentOptions", "VoteOptions"
    rows = [*rows_of("config.md"), *rows_of("data.md")]
    for section in schema, *(schema["$defs"][name] for name in sections):
        for key, value in section["properties"].items():
            assert any(k == key and text.startswith(value["description"]) for k, text in rows), key


def test_every_layer_type_is_described():
    definitions = json_schema()["$defs"]
    described = {kind: definitions[kind]["properties"]["type"] for kind in LAYER_TYPES}
    assert all(each["description"] for each in described.values())
    assert described["Crop"]["description"] == "Keeps the centre."


def test_a_new_layer_type_needs_no_docstring(monkeypatch):
    monkeypatch.setitem(LAYER_TYPES, "Bare", type("Bare", (LAYER_TYPES["Branch"],), {}))
    assert json_schema()["$defs"]["Bare"]["properties"]["type"] == {"description": ""}


@pytest.mark.parametrize("text", [
    "epochs: 3",
    "train: {epochs: 0}",
    "train: {optimizer: adam}",
    "train: {groups: {0: {strat: 0.2}}}",
    "by_backbone: [{match: resnet18, trian: {}}]",
    "data: {columns: {lable: a}}",
    "network: [{channels: 3}]",
    "network: [{type: Conv, channels: 3}]",
    "network: [{type: Conv, channels: 3, kernel: big}]",
    "network: [{type: Pooling, units: 3}]",
    "network: [{type: BasicBlock, chanels: 3}]",
    "blocks: {Unit: {layers: [{type: FC, units: $width, activation: rleu}]}}",
])  # fmt: skip
def test_mistakes_are_marked(errors_in, text):
    assert errors_in(text)
