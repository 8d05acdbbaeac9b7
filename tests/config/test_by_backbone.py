import pytest

from cudacnn.config import find_config, load_config, parse_config
from cudacnn.config.load import saved_config
from cudacnn.errors import InputError

OWN = "extends: finetune\nnetwork: resnet50\n"


def settings(config):
    return config.train.lr, config.train.freeze, config.augment.resized_crop


@pytest.mark.parametrize("text, overrides, expected", [
    ("extends: finetune", [], (1e-4, "auto", None)),
    ("extends: finetune", ["network=mobilenetv3_small"], (3e-4, "early", 0.35)),
    (OWN, [], (1e-3, "early", 0.35)),
    (OWN, ["network=convnext_tiny"], (1e-4, "auto", None)),
    (OWN, ["network.fc.bias=false"], (1e-3, "early", 0.35)),
    (OWN, ["train.weights=null"], (1e-4, "auto", None)),  # or random layers would be frozen
    (OWN, ["train.lr=3e-4", "augment=null"], (3e-4, "early", None)),
    (OWN + "train: {lr: 0.01, freeze: null}\naugment: null", [], (0.01, "none", None)),
    (OWN + "by_backbone: [{match: resnet5*, train: {lr: 0.5}}]", [], (0.5, "early", 0.35)),
    (OWN + "by_backbone: [{match: resnet18, train: {lr: 0.5}}]", [], (1e-3, "early", 0.35)),
    (find_config("finetune").read_text(), ["network=resnet34"], (2e-3, "early", 0.35)),
])  # fmt: skip
def test_they_apply_to_their_backbone_and_give_way_to_the_user(text, overrides, expected):
    config = parse_config(text, overrides=overrides)
    assert settings(config) == expected
    assert saved_config(config.to_yaml(), "saved", "").resolved() == config.resolved()


def test_a_resumed_run_keeps_its_overrides():
    first = load_config("finetune", ["network=resnet18", "train.lr=0.02", "train.epochs=3"])
    again = load_config("finetune", earlier=first.overrides)
    assert again.resolved() == first.resolved() and again.train.lr == 0.02


@pytest.mark.parametrize("entries, message", [
    ("{resnet18: {}}", "must be a list"),
    ("[resnet18]", "must be a mapping"),
    ("[{train: {lr: 1}}]", "needs a `match`"),
    ("[{match: [resnet18, resnet81]}]", "names no backbone; did you mean"),
    ("[{match: {}}]", "names no backbone"),
    ("[{match: resnet18, trian: {}}]", "cannot change `trian`; did you mean `train`"),
    ("[{match: resnet50, train: {lr: fast}}]", "`train.lr` must be"),
])  # fmt: skip
def test_mistakes_are_named_with_their_line(entries, message):
    with pytest.raises(InputError, match=f"config:3: .*{message}"):
        parse_config(f"{OWN}by_backbone: {entries}")


@pytest.mark.parametrize("overrides, rate", [([], None), (["train.teacher=big"], 0.5)])
def test_an_entry_may_need_a_teacher(tmp_path, overrides, rate):
    (path := tmp_path / "own.yaml").write_text(
        "{data: {path: x}, network: resnet18, train: {weights: auto},"
        " by_backbone: [{match: resnet*, teacher: true, train: {lr: 0.5}}]}"
    )
    assert load_config(path, overrides).train.lr == rate
