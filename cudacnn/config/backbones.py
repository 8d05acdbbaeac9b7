"""Resolves `network: auto` and `train.weights: auto`, each from the other."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
from msgspec import Struct, field

from cudacnn.config.blocks import expand
from cudacnn.config.document import Node, Origin, parse
from cudacnn.config.files import AUTO, DEFAULT_BACKBONE, RECIPES, include_network, read_config
from cudacnn.config.hub import BACKBONES, HubModel, ModelSettings, downloaded_model
from cudacnn.config.keys import find
from cudacnn.errors import InputError
from cudacnn.layers.geometry import triple


class Pretraining(Struct, frozen=True):
    """The network and weights that a config's `auto` values stand for."""

    network: str | list[Node]  # for `network: auto`: a recipe's name, or an earlier run's layers
    weights: str | None = None  # for `train.weights: auto`
    backbone: str | None = None  # which `by_backbone` matches
    data: dict[str, str] = field(default_factory=dict)  # an earlier run's `size` and `channels`

    def fill_in(self, root: Node) -> None:
        """Replaces each `auto` in the config."""
        if (weights := find(root, "train.weights")) and weights.value == AUTO and self.weights:
            weights.value = weights.text = self.weights
        if not (network := find(root, "network")) or network.value != AUTO:
            return
        network.value = copy.deepcopy(self.network)
        include_network(root)
        # A run's network expects the input that it had. That replaces a recipe's, but not a user's.
        for key, text in self.data.items():
            if (node := find(root, f"data.{key}")) and Origin.RECIPE in node.origin:
                given = parse(text, node.place, numbered=False)
                node.value, node.text = given.value, given.text


def resolve_weights(root: Node) -> Pretraining:
    """Works out what `auto` stands for. No other step opens a checkpoint or asks the hub."""
    network, weights = find(root, "network"), find(root, "train.weights")
    if not (network and weights and isinstance(weights.value, str)):
        return Pretraining(DEFAULT_BACKBONE)
    if weights.value == AUTO:
        recipe = DEFAULT_BACKBONE if network.value == AUTO else _recipe_like(network, root)
        is_exact = network.value == AUTO or network.text == recipe
        return Pretraining(recipe, BACKBONES[recipe], recipe if is_exact else None)
    if network.value != AUTO:
        backbone = network.text if network.text in BACKBONES else None
        return Pretraining(DEFAULT_BACKBONE, backbone=backbone)
    try:
        return _of_weights(weights.value)
    except InputError as error:
        raise weights.error(str(error)) from None


def _recipe_like(network: Node, root: Node) -> str:
    """The backbone that the network is, or is a variant of."""
    recipe = network.text if network.text in BACKBONES else _nearest_backbone(_layer_widths(root))
    if not recipe:
        raise network.error(
            f"only these networks come with weights: {', '.join(BACKBONES)}. For another, give "
            "`train.weights`, or train it from scratch with a config of its own"
        )
    return recipe


def _of_weights(weights: str) -> Pretraining:
    """The network that suits a run, a file of weights, or a model on the hub."""
    path, settings = Path(weights), ModelSettings()
    if not path.exists():
        model = HubModel.named(weights)
        if not (settings := model.settings()).architecture:
            path = model.weights()
    elif downloaded := downloaded_model(path):
        path, settings = downloaded
    elif path.is_dir():
        checkpoints = (path / f"{name}.safetensors" for name in ("best", "last"))
        if not (checkpoint := next(filter(Path.is_file, checkpoints), None)):
            raise InputError(f"{path} holds no checkpoint, and no model.safetensors")
        path = checkpoint
    if settings.recipe in BACKBONES:
        return Pretraining(settings.recipe, backbone=settings.recipe)
    if settings.architecture:
        problem = f"these weights are for {settings.architecture}, which has no recipe"
        raise InputError(f"{problem}: write its layers in a file, and name that with `network`")
    return _of_file(path)


def _of_file(file: Path) -> Pretraining:
    """The network that a checkpoint records, or else the backbone whose tensors the file has."""
    try:
        with safetensors.safe_open(file, "np") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            shapes = {name: opened.get_slice(name).get_shape() for name in names}
        if metadata.get("format") == "cudacnn":
            run = parse(json.loads(metadata["config"]), f"the config in {file}")
            data = _input_of(run, json.loads(metadata["preprocessing"])["shape"])
            backbone = _nearest_backbone(_layer_widths(run))
            return Pretraining(run.value["network"].value, backbone=backbone, data=data)
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{file} is truncated, damaged or not a checkpoint ({error})") from None
    widths = {name.rpartition(".")[0]: shape[0] for name, shape in shapes.items() if shape}
    if recipe := _nearest_backbone(widths):
        return Pretraining(recipe, backbone=recipe)
    raise InputError(f"{file} does not say which network it is for, so name one with `network`")


def _input_of(run: Node, stored: list[int]) -> dict[str, str]:
    """The `size` and `channels` that a run's network saw, as YAML."""
    depth, height, width, channels = stored
    crop = find(run, "augment.crop")
    _, top, left = triple(crop.plain() if crop else 0, depth, 0)
    height, width = height - top, width - left
    return {
        "size": f"{height}" if height == width else f"[{height}, {width}]",
        "channels": f"{channels}" if channels in (1, 3) else "null",
    }


def _nearest_backbone(widths: Mapping[str, object]) -> str | None:
    """The backbone that has the most of these layers, if that is over half.

    Among equals, it is the one whose layers' widths agree best, and then the smallest.
    """

    def likeness(recipe: str) -> tuple[int, int, int]:
        its_own = _layer_widths(read_config(RECIPES / f"{recipe}.yaml"))
        shared = its_own.keys() & widths.keys()
        return len(shared), sum(its_own[name] == widths[name] for name in shared), -len(its_own)

    nearest = max(BACKBONES, key=likeness)
    return nearest if 2 * likeness(nearest)[0] > len(widths) else None


def _layer_widths(root: Node) -> dict[str, object]:
    """Each layer's `channels` by its name, or None where it has no such key."""
    layers = expand(root.value["network"], root.value.get("blocks"))
    return {layer.name: (key := find(layer.node, "channels")) and key.value for layer in layers}
