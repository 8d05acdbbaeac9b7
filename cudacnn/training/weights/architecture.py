"""Checks that pretrained weights belong to a network. Matching names and shapes do not prove it."""

from collections.abc import Collection, Sequence

from cudacnn.layers import DATA, Network
from cudacnn.layers.base import Layer
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.network import breadth_first
from cudacnn.layers.options import Tuning

# These affect how a layer starts or trains, but not what it computes from given weights.
TRAINING_KEYS = {
    *Tuning.model_fields, "init", "init_scale", "bias_init", "scale_init", "dropout", "sparsity",
    "update", "statistics", "method",
}  # fmt: skip
ACTIVATION_KEYS = ("activation", "function", "slope", "limits")
IDENTITIES = ("Dropout", "DropPath", "Branch")  # at test time

Options = dict[str, object]


def unfilled_trunk(network: Network, loaded: Collection[str]) -> str | None:
    """A parameter that is not among `loaded` and must be, if there is one.

    Only a head may be new: SoftMax layers, and layers with no spatial extent that feed no others
    with loaded weights.
    """
    layers = {layer.name: layer for layer in network.layers}
    trunk = {network.parameters[name].layer for name in loaded}
    trunk |= {name for name in layers if network.shapes[name][:3] != (1, 1, 1)}
    trunk -= {name for name, layer in layers.items() if isinstance(layer, SoftMax)}
    for layer in reversed(network.layers):
        if layer.name in trunk:
            trunk.update(layer.inputs)
    missing = (name for name, p in network.parameters.items() if p.layer in trunk)
    return next((name for name in missing if name not in loaded), None)


def first_difference(
    ours: Sequence[Layer], theirs: Sequence[Layer], names: Collection[str]
) -> str | None:
    """Describes the first of the named layers that computes something else in the two networks."""
    known: dict[str, int] = {}
    our_ids, their_ids = _function_ids(ours, known), _function_ids(theirs, known)
    their_options = {layer.name: _options(layer) for layer in theirs}
    for layer in breadth_first(ours):
        if layer.name in names and our_ids[layer.name] != their_ids.get(layer.name):
            break
    else:
        return None
    for earlier in breadth_first(ours):  # the cause may be a layer before it, with no weights
        here = _options(earlier)
        there = their_options.get(earlier.name, here)
        if key := next((key for key in here | there if here.get(key) != there.get(key)), None):
            return f"`{earlier.name}` has {key} {here.get(key)} here, but {there.get(key)} there"
        if earlier is layer:
            break
    return f"the layers that lead to `{layer.name}` differ"


def _function_ids(layers: Sequence[Layer], known: dict[str, int]) -> dict[str, int]:
    """Numbers each layer by the function of the images that it computes, before its activation.

    Equal functions get equal numbers, whatever the layers are called, and whether an activation is
    an option or a layer of its own. `known` holds the numbers given so far.
    """

    def number(*description: object) -> int:
        return known.setdefault(repr(description), len(known))

    before_activation, outputs = {}, {DATA: number(DATA)}
    for layer in breadth_first(layers):
        options, inputs = _options(layer), [outputs[name] for name in layer.inputs]
        activation = [options.pop(key) for key in ACTIVATION_KEYS if key in options]
        if options.get("mode") == "sum" and "weights" not in options:
            inputs.sort()
        is_identity = options["type"] in (*IDENTITIES, "Activation")
        value = inputs[0] if is_identity else number(sorted(options.items()), inputs)
        before_activation[layer.name] = value
        outputs[layer.name] = (
            value if activation in ([], ["identity"]) else number(activation, value)
        )
    return before_activation


def _options(layer: Layer) -> Options:
    """The options that decide what the layer computes, each in one spelling."""
    options = layer.resolved()
    if isinstance(layer, SoftMax) or options["type"] in IDENTITIES:
        return {"type": options["type"]}
    for key in "kernel", "size", "stride", "padding", "dilation":
        if isinstance(options.get(key), list) and len(set(options[key])) == 1:
            options[key] = options[key][0]
    if "size" in options:
        options.setdefault("stride", options["size"])
    kernel, is_plain = options.get("kernel"), options.get("stride") == options.get("dilation") == 1
    if options.get("padding") == "valid":
        options["padding"] = 0
    elif options.get("padding") == "same" and is_plain and isinstance(kernel, int) and kernel % 2:
        options["padding"] = kernel // 2
    return {k: v for k, v in options.items() if k not in {*TRAINING_KEYS, "name", "inputs"}}
