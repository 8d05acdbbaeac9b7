"""Starting weights from a cudacnn run, a safetensors file or the Hugging Face hub."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import Config, load_config, recipe_names
from cudacnn.config.hub import HubModel, ModelSettings, downloaded_model
from cudacnn.data.provenance import Provenance
from cudacnn.errors import InputError
from cudacnn.layers import Network
from cudacnn.layers.base import Layer
from cudacnn.layers.dense import SoftMax
from cudacnn.runs.checkpoint import verified
from cudacnn.runs.folders import describe_model, find_model
from cudacnn.runs.tensor_files import read_tensors
from cudacnn.runs.weights import export_record, is_exported, source_checkpoint
from cudacnn.system.console import say
from cudacnn.training.weights.architecture import first_difference, unfilled_trunk


class Pretrained(Struct, frozen=True):
    """Weights to start from, and whatever is known of how they were trained."""

    source: str
    arrays: dict[str, np.ndarray]
    mean: tuple[float, ...] = ()  # the normalisation that it was trained with, if that is known
    std: tuple[float, ...] = ()
    classes: tuple[str, ...] | None = None
    provenance: Provenance | None = None  # this and `layers` are known for a cudacnn run
    layers: Sequence[Layer] = ()
    architecture: str | None = None  # for a model from the hub, spelt as a recipe's name would be

    def supplied(self, network: Network, classes: tuple[str, ...]) -> list[str]:
        """The names of the parameters that it fills. A head for other classes is left out."""
        heads = {layer.name for layer in network.layers if isinstance(layer, SoftMax)}
        same_classes = self.classes in (None, classes)
        return [
            name
            for name, parameter in network.parameters.items()
            if name in self.arrays
            if parameter.layer not in heads
            or (same_classes and self.arrays[name].shape == parameter.shape)
        ]

    def parameters_for(
        self, config: Config, network: Network, classes: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """The arrays that the network starts from. They must be for it, and fill its trunk."""
        matched = {}
        for name in self.supplied(network, classes):
            array, shape = self.arrays[name], network.parameters[name].shape
            array = array.astype(np.float32, copy=False)
            if array.ndim == len(shape) == 4 and (array.shape[1], shape[1]) == (3, 1):
                array = array.sum(1, keepdims=True)  # colour filters, for grey images
            if array.ndim == len(shape) == 4 and (array.shape[1], shape[1]) == (1, 3):
                array = (array / np.float32(3)).repeat(3, 1)  # grey filters, for colour images
            if not np.isfinite(array).all():
                raise config.error("train.weights", f"`{name}` holds a NaN or an infinity")
            if array.shape != shape:
                problem = f"`{name}` is {array.shape} in the weights, but {shape} in the network"
                raise config.error("train.weights", problem)
            matched[name] = array
        if mismatch := self._mismatch(network, matched):
            raise config.error("train.weights", f"these weights are another network's: {mismatch}")
        return matched

    def _mismatch(self, network: Network, matched: Collection[str]) -> str | None:
        layers = {network.parameters[name].layer for name in matched}
        heads = {layer.name for layer in network.layers if isinstance(layer, SoftMax)}
        for name in sorted(self.arrays.keys() - network.parameters.keys()):
            layer, _, role = name.rpartition(".")
            is_stray_bias = role == "bias" and layer in layers - heads
            if self.arrays[name].ndim > 2 or role == "running_mean" or is_stray_bias:
                return f"this one has no place for `{name}`"
        if not matched:
            return f"this one has no place for `{min(self.arrays, default='any tensor')}`"
        if missing := unfilled_trunk(network, matched):
            return f"they lack `{missing}`, and only a network's head may start untrained"
        # A head that follows new layers counts as new too, even if weights are loaded into it.
        if any(p.layer not in layers | heads for p in network.parameters.values()):
            layers -= heads
        if self.layers:
            return first_difference(network.layers, self.layers, layers)
        if not self.architecture:
            return None
        if (recipe := self.architecture) in recipe_names():
            difference = first_difference(network.layers, load_config(recipe).layers, layers)
            return difference and f"they are for {recipe}, and {difference}"
        # Nothing is known of that architecture, so trust a network that was written for it.
        for other in map(load_config, recipe_names()):
            if not (other.train.weights or first_difference(network.layers, other.layers, layers)):
                return f"they are for {self.architecture}, and this is {other.name}"
        return None


def load_pretrained(config: Config, name: str) -> Pretrained:
    path, settings = Path(name), ModelSettings()
    try:
        if not path.exists():
            model = HubModel.named(name)
            path, settings = model.weights(), model.settings()
        else:
            path, settings = downloaded_model(path) or (find_model(name), settings)
    except InputError as error:
        raise config.error("train.weights", str(error)) from None
    return _from_file(path, name, settings)


def _from_export(path: Path, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Pretrained:
    record = export_record(path, metadata)
    known = record.preprocessing
    pretrained = Pretrained(str(path), arrays, known.mean, known.std, record.classes)
    if run := source_checkpoint(path, record):
        return replace(pretrained, provenance=run.provenance, layers=run.config.layers)
    say(f"the run that made {path} is not here, so images that it has seen cannot be recognised")
    return pretrained


def _from_file(path: Path, name: str, settings: ModelSettings) -> Pretrained:
    metadata, arrays = read_tensors(path, mapped=not Path(name).exists())  # in the hub's cache
    if is_exported(metadata):
        return _from_export(path, metadata, arrays)
    if metadata.get("format") != "cudacnn":
        known = settings.pretrained_cfg
        return Pretrained(name, arrays, known.mean, known.std, architecture=settings.recipe)
    checkpoint = verified(path, metadata, arrays)
    record = checkpoint.record
    weights = {name: array for name, array in arrays.items() if ":" not in name}
    preprocessing = record.preprocessing
    return Pretrained(
        describe_model(path),
        weights,
        preprocessing.mean,
        preprocessing.std,
        record.classes,
        checkpoint.provenance,
        checkpoint.config.layers,
    )
