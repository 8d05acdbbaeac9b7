import pytest

from cudacnn.config import load_config, parse_config, recipe_names
from cudacnn.errors import InputError


@pytest.mark.parametrize("name", recipe_names())
def test_extending_a_recipe_with_nothing_gives_that_recipe(name):
    assert parse_config(f"extends: {name}").resolved() == load_config(name).resolved()


@pytest.mark.parametrize("recipe, text, overrides", [
    ("mnist", "train: {epochs: 3}\nreport: false", ["train.epochs=3", "report=false"]),
    ("mnist", "augment: null", ["augment=null"]),
    ("mnist", "network: {conv1: {channels: 8}, 4: {units: 9}}",
     ["network.conv1.channels=8", "network.fc1.units=9"]),
    ("mnist", "network: [{type: SoftMax}]", ["network=[{type: SoftMax}]"]),
    ("mnist", "train: {schedule: [{lr: 1, epochs: 2}]}", ["train.schedule=[{lr: 1, epochs: 2}]"]),
    ("mnist", "train: {weight_decay: null}", ["train.weight_decay=0"]),
    ("finetune", "train: {epochs: 3}", ["train.epochs=3"]),
    ("finetune", "network: resnet34", ["network=resnet34"]),
    ("finetune", "network: efficientnet_b0", ["network=efficientnet_b0"]),
])  # fmt: skip
def test_extending_is_like_overriding(recipe, text, overrides):
    extended = parse_config(f"extends: {recipe}\n{text}")
    assert extended.resolved() == load_config(recipe, overrides).resolved()
    assert extended.resolved() != load_config(recipe).resolved()


def test_a_borrowed_network_and_its_blocks_can_be_edited(tmp_path):
    (tmp_path / "base.yaml").write_text("data: {}\nnetwork: resnet50")
    (tmp_path / "a.yaml").write_text("extends: base.yaml\nnetwork: {conv1: {kernel: 3}}")
    (tmp_path / "b.yaml").write_text(
        "extends: base.yaml\nblocks: {Bottleneck: {layers: {conv2: {kernel: 5, padding: 2}}}}"
    )
    assert load_config(tmp_path / "a.yaml").layers[0].kernel == 3
    layers = {layer.name: layer for layer in load_config(tmp_path / "b.yaml").layers}
    assert layers["layer3.1.conv2"].kernel == 5


def test_each_path_starts_from_the_file_that_holds_it(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/base.yaml").write_text(
        "extends: resnet18\ndata: {path: train.csv, columns: {group: patient}}"
    )
    (tmp_path / "resnet18.yaml").write_text(
        "extends: shared/base.yaml\ndata: {images: photos, columns: {group: null}}"
    )
    data = load_config(tmp_path / "resnet18.yaml").data
    assert data.path == str(tmp_path / "shared/train.csv")
    assert data.images == str(tmp_path / "photos")
    assert (data.size, data.columns.resolved()) == (256, {"group": None})


@pytest.mark.parametrize("own, base, message", [
    ("extends: mnsit", "", "own.yaml:1: `mnsit` is neither .* did you mean `mnist`"),
    ("extends: [mnist]", "", "own.yaml:1: `extends` must name one"),
    ("extends: base.yaml", "extends: own.yaml", "cycle: own.yaml -> base.yaml -> own.yaml"),
    ("extends: base.yaml", "extends: mnist\ntrain: {lr: x}", "base.yaml:2: `train.lr` must be"),
    ("extends: finetune\ntrain: {patience: 2, metric: last}", "", "own.yaml:2: `patience` has no"),
    ("extends: finetune\ntrain: {epochs: 2, muon: {iterations: 2}}", "", "`train.muon` has no"),
    ("extends: mnist\nnetwork: {cnov1: {kernel: 3}}", "", "own.yaml:2: .* did you mean `conv1`"),
])  # fmt: skip
def test_errors_name_the_file_that_has_them(tmp_path, own, base, message):
    (tmp_path / "own.yaml").write_text(own)
    (tmp_path / "base.yaml").write_text(base)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "own.yaml")
