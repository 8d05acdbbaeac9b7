import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudacnn.config import find_config, load_config, parse_config, recipe_names
from cudacnn.errors import InputError
from cudacnn.layers import Network, NetworkError, breadth_first

GOOD = """\
data: {dataset: quickstart}
network:
  - {name: conv, type: Conv, channels: 4, kernel: 3}
  - name: pool
    type: Pooling
    size: 2
  - {name: head, type: SoftMax}
train:
  lr: 1e-3
  epochs: 2
"""


def layers_of(network, blocks="{}"):
    return parse_config(f"data: {{}}\nblocks: {blocks}\nnetwork: {network}").layers


@pytest.mark.parametrize("old, new, line, cause", [
    ("channels:", "chanels:", 3, "unknown key `chanels`; did you mean `channels`?"),
    ("    size: 2", "    sise: 2", 6, "did you mean `size`?"),
    ("type: Pooling", "type: pool", 5, "unknown layer type `pool`; did you mean `Pooling`?"),
    ("train:", "trian:", 8, "did you mean `train`?"),
    ("  epochs: 2", "  lr: 2", 10, "duplicate key `lr`"),
    ("epochs: 2", "epochs: 2.5", 10, "`train.epochs` must be a whole number, not `2.5`"),
    ("epochs: 2", "epochs: true", 10, "must be a whole number"),
    ("epochs: 2", "epochs: 0", 10, "greater than or equal to 1"),
    ("epochs: 2", "epochs: 1:30", 10, "not the text `1:30`"),
    ("1e-3", "0,001", 9, "must be a number, not the text `0,001`"),
    ("1e-3", "1e999", 9, "finite"),
    ("epochs: 2", "schedule: cosin", 10, "did you mean `cosine`?"),
    ("epochs: 2", "schedule: [{lr: 1, epoch: 2}]", 10, "did you mean `epochs`?"),
    ("epochs: 2", "schedule: [{lr: 1, epochs: 2}]", 9, "`lr` has no effect beside stages"),
    ("kernel: 3", "kernel: 0", 3, "greater than or equal to 1"),
    (", kernel: 3", "", 3, "`kernel` is missing"),
    ("kernel: 3", "kernel: 3, slope: 0.2", 3, "`slope` has no effect"),
    ("    size: 2", "    input: cnov", 6, "no input is called `cnov`; did you mean `conv`?"),
    ("name: conv,", "name: conv, input: pool,", 3, "cycle: conv -> pool -> conv"),
    ("name: head,", "name: head, input: conv,", 4, "`pool`: its output is unused"),
    ("name: head,", "name: conv,", 7, "already taken"),
    ("name: head,", "inputs: [conv, pool],", 7, "takes one input"),
    ("  lr:", "\tlr:", 9, "indented with a tab"),
    ("  lr:", "\xa0\xa0lr:", 9, "non-breaking space"),
    ("lr: ", "lr:\xa0", 9, "non-breaking space"),
    ("epochs: 2", "epochs: \xa02", 10, "non-breaking space"),
    ("kernel: 3", "kernel:\xa03", 3, "non-breaking space"),
    ("data:", "```yaml\ndata:", 1, "Markdown fence"),
    ("kernel: 3}", "kernel: 3", 4, "from line 3"),
    ("1e-3", "!!python/object/apply:os.getcwd []", 9, "are not read"),
])  # fmt: skip
def test_a_fault_names_its_file_line_and_cause(cli, tmp_path, old, new, line, cause):
    assert GOOD.count(old) == 1
    (tmp_path / "net.yaml").write_text(GOOD.replace(old, new))
    message = cli("train", "net.yaml", status=2).stderr
    assert message.startswith(f"error: net.yaml:{line}: ") and cause in message
    assert message.count("\n") == 1
    assert not (tmp_path / "Result").exists()


def test_a_shape_that_does_not_fit_names_its_layer(cli, tmp_path):
    (tmp_path / "net.yaml").write_text(GOOD.replace("size: 2", "size: 27"))
    message = cli("train", "net.yaml", status=2).stderr
    assert "net.yaml:4: layer `pool`: a 27x27 window does not fit its input of 4x26x26" in message
    assert not (tmp_path / "Result").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "net.yaml").write_text(f"# réseau\n{GOOD}", encoding, newline="\r\n")
    assert load_config(tmp_path / "net.yaml").resolved() == parse_config(GOOD).resolved()


def test_scalars_mean_what_they_look_like():
    config = parse_config(GOOD, overrides=[
        "train={lr: 5E-4, epochs: 010, batch_size: 1e2, seed: 1_000}",
        "data.classes=[no, 007, 1e3, 2026-01-01]", "augment.flip=yes",
    ])  # fmt: skip
    train = config.train
    assert (train.lr, train.epochs, train.batch_size, train.seed) == (5e-4, 10, 100, 1000)
    assert config.data.classes == ["no", "007", "1e3", "2026-01-01"]
    assert config.augment.flip is True
    assert parse_config(config.to_yaml()).resolved() == config.resolved()


def test_overrides_reach_layers_by_name_or_number():
    conv, pool, _ = parse_config(
        GOOD, overrides=["network.conv.kernel=[1, 5]", "network.1.size=3"]
    ).layers
    assert (conv.kernel, pool.size) == ([1, 5], 3)
    with pytest.raises(InputError, match=r"train\.rl=1: unknown key `train\.rl`"):
        parse_config(GOOD, overrides=["train.rl=1"])
    with pytest.raises(InputError, match="there is no `cnov` to set; did you mean `conv`"):
        parse_config(GOOD, overrides=["network.cnov.kernel=1"])


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/net.yaml").write_text(GOOD.replace("dataset: quickstart", "path: 2024"))
    monkeypatch.chdir(tmp_path)
    assert load_config("sub/net.yaml").data.path == str(tmp_path / "sub" / "2024")
    assert load_config("sub/net.yaml", ["data.path=a: b #1"]).data.path == str(tmp_path / "a: b #1")
    assert load_config("sub/net.yaml", ["data={path: [a]}"]).data.path == [str(tmp_path / "a")]


def test_the_order_is_breadth_first_whatever_the_file_order():
    layers = layers_of("""[
        {name: head, type: SoftMax, input: join}, {name: join, type: Combine, inputs: [deep, b]},
        {name: deep, type: Branch, input: a}, {name: a, type: Branch, input: data},
        {name: b, type: Branch, input: data}]""")
    assert [layer.name for layer in breadth_first(layers)] == ["a", "b", "deep", "join", "head"]


def test_blocks_take_arguments_repeat_and_skip():
    blocks = """{Unit: {arguments: {width: null, extra: false}, layers: [
        {name: a, type: NIN, channels: 2 * $width}, {name: b, type: Dropout, when: $extra},
        {type: Combine, inputs: [input, b]}]}}"""
    layers = layers_of(
        "[{name: u, type: Unit, width: 3, repeat: 2, first: {extra: true}}, {type: SoftMax}]",
        blocks,
    )
    assert [(layer.name, layer.inputs) for layer in layers] == [
        ("u.0.a", ["data"]),
        ("u.0.b", ["u.0.a"]),
        ("u.0.combine1", ["data", "u.0.b"]),
        ("u.1.a", ["u.0.combine1"]),
        ("u.1.combine1", ["u.0.combine1", "u.1.a"]),
        ("softmax1", ["u.1.combine1"]),
    ]
    assert layers[0].channels == 6


def test_anchors_and_merges():
    first, second, _ = layers_of(
        "[&c {type: NIN, channels: 4, activation: relu}, {<<: *c, channels: 8}, {type: SoftMax}]"
    )
    assert (first.channels, second.channels, second.activation) == (4, 8, "relu")


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)
NESTED = """{A: {layers: [{type: B, repeat: 999}]},
    B: {layers: [{type: Branch, when: false, repeat: 999}]}}"""


@pytest.mark.parametrize("text, cause", [
    (LAUGHS, "passes 100,000 values"),
    ("a: &a [*a]", "nested more than 32"),
    ("[" * 200 + "]" * 200, "nested more than 32"),
    ("[" * 500_000, "nest"),
    ("#" * (2**20 + 1), "at most 1 MiB"),
    ("data: {}\nnetwork: [{type: One, repeat: 1999}, {type: One, repeat: 2}]", "2,000 layers"),
    ("data: {}\nblocks: {A: {layers: [{type: A}]}}\nnetwork: [{type: A}]", "use itself"),
    (f"data: {{}}\nblocks: {NESTED}\nnetwork: [{{type: A, repeat: 999}}]", "passes 100,000 values"),
    ("", "must be a mapping"),
], ids=range(9))  # fmt: skip
def test_limits(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(text)


@pytest.mark.parametrize("name", recipe_names())
def test_a_resolved_recipe_reads_back_the_same(name):
    config = load_config(name)
    assert parse_config(config.to_yaml()).resolved() == config.resolved()


@pytest.mark.parametrize("name, shape, classes, parameters", [
    ("mnist", (1, 28, 28, 1), 10, 582_026),
    ("cifar10", (1, 24, 24, 3), 10, 5_077_898),
    ("resnet18", (1, 224, 224, 3), 1000, 11_689_512),
    ("resnet34", (1, 224, 224, 3), 1000, 21_797_672),
    ("resnet50", (1, 224, 224, 3), 1000, 25_557_032),
])  # fmt: skip
def test_recipes_are_the_networks_that_they_name(name, shape, classes, parameters):
    assert Network(load_config(name).layers, shape, classes).parameter_count == parameters


JUNK = [
    "", "0", "-1", "1e9", "99999999999999999999", "x", "null", "true", "[]", "{}", "[1, 2]",
    "$width", "'", ":", "\n", "*a", "same", "input", "data", "2.5", "[[1]]", "{a: 1}", "\x00",
]  # fmt: skip


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(["inception", "cifar10", "recurrent", "cifar10-fast"]), st.data())
def test_a_mutated_config_gives_a_network_or_a_clear_error(name, data):
    tokens = re.findall(r"[\w.$-]+|\W", re.sub("#.*", "", find_config(name).read_text()))
    words = [index for index, token in enumerate(tokens) if token.strip()]
    for index in data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=2)):
        tokens[index] = data.draw(st.sampled_from(JUNK + tokens))
    try:
        config = parse_config("".join(tokens), "net.yaml")
        assert Network(config.layers, (1, 32, 32, 3), 10).parameters
        json.dumps(config.resolved())
    except InputError as error:
        lines = re.sub(r"^the config has \d+ errors:\n  |\n  and \d+ more$", "", str(error))
        assert all(re.match(r"net\.yaml(:\d+)?: \S", line) for line in lines.split("\n  "))
    except NetworkError as error:
        assert re.match(r"net\.yaml:\d+: layer", str(config.network_error(error)))
