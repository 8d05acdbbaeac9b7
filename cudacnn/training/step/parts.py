"""Divides any network into its early layers, its last stage and its head, and says which freeze."""

from cudacnn.config.schema import Part, TrainOptions
from cudacnn.layers import Network
from cudacnn.layers.dense import FC, SoftMax

# Training the last stage triples a run's time, and a small set has little to teach it.
IMAGES_FOR_LAST_STAGE = 400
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

    The late part starts where the feature maps reach their final size. The head starts at a dense
    layer that no feature map depends on, so a squeeze-and-excitation gate is not in it.
    """
    grids = {layer.name: network.shapes[layer.name][:3] for layer in network.layers}
    trunk = {name for name, grid in grids.items() if grid != (1, 1, 1)}
    final = next((grids[name] for name in reversed(grids) if name in trunk), None)
    for layer in reversed(network.layers):
        if layer.name in trunk:
            trunk.update(layer.inputs)
    parts: dict[str, Part] = {}
    for layer in network.layers:
        before = {parts.get(name) for name in layer.inputs}
        if layer.name not in trunk and (isinstance(layer, FC | SoftMax) or "head" in before):
            parts[layer.name] = "head"
        else:
            parts[layer.name] = (
                "late" if grids[layer.name] == final or "late" in before else "early"
            )
    return parts
