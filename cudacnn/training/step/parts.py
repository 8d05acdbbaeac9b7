"""Divides any network into its early layers, its last stage and its head, and says which freeze."""

from cudacnn.config.schema import Part, TrainOptions
from cudacnn.layers import Network
from cudacnn.layers.dense import FC, SoftMax
from cudacnn.layers.normalization import LayerNorm
from cudacnn.layers.transformer import Attention

# Training the last stage triples a run's time, and a small set has little to teach it.
IMAGES_FOR_LAST_STAGE = 400
LATE_TRANSFORMER_BLOCKS = 3
FROZEN_PARTS: dict[str, tuple[Part, ...]] = {
    "none": (),
    "early": ("early",),
    "trunk": ("early", "late"),
}


def frozen_parts(train: TrainOptions, images: int) -> tuple[Part, ...]:
    if train.freeze != "auto":
        return FROZEN_PARTS[train.freeze]
    if not train.weights:
        return ()
    return FROZEN_PARTS["trunk" if images < IMAGES_FOR_LAST_STAGE else "early"]


def parts_of(network: Network) -> dict[str, Part]:
    """Each layer's part.

    The late part starts where the feature maps reach their final size, or at a transformer's last
    few blocks. The head starts at a dense layer that no feature map depends on, so a
    squeeze-and-excitation gate is not in it.
    """
    grids = {layer.name: network.shapes[layer.name][:3] for layer in network.layers}
    trunk = {name for name, grid in grids.items() if grid != (1, 1, 1)}
    final = next((grids[name] for name in reversed(grids) if name in trunk), None)
    late = _late_block(network) or {name for name in grids if grids[name] == final}
    for layer in reversed(network.layers):
        if layer.name in trunk:
            trunk.update(layer.inputs)
    parts: dict[str, Part] = {}
    for layer in network.layers:
        before = {parts.get(name) for name in layer.inputs}
        if layer.name not in trunk and (isinstance(layer, FC | SoftMax) or "head" in before):
            parts[layer.name] = "head"
        else:
            parts[layer.name] = "late" if layer.name in late or "late" in before else "early"
    return parts


def _late_block(network: Network) -> set[str]:
    """The attention of the first late block and any norm before it; empty if there are too few."""
    attentions = [layer for layer in network.layers if isinstance(layer, Attention)]
    if len(attentions) < LATE_TRANSFORMER_BLOCKS:
        return set()
    first = attentions[-LATE_TRANSFORMER_BLOCKS]
    norms = {layer.name for layer in network.layers if isinstance(layer, LayerNorm)}
    return {first.name, *norms.intersection(first.inputs)}
