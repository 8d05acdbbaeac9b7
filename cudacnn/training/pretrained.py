"""Starting weights from a cudacnn run, a safetensors file or the Hugging Face hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Provenance
from cudacnn.errors import Failure
from cudacnn.layers import Network
from cudacnn.layers.dense import SoftMax
from cudacnn.runs.checkpoint import read_tensors, verified
from cudacnn.runs.folders import find_model

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)")


@dataclass(frozen=True)
class Pretrained:
    arrays: dict[str, np.ndarray]
    mean: tuple[float, ...] = ()  # the normalisation that it was trained with, if that is known
    std: tuple[float, ...] = ()
    classes: tuple[str, ...] | None = None
    provenance: Provenance | None = None  # known for a cudacnn run

    def parameters_for(
        self, config: Config, network: Network, classes: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """The parameters that it supplies. A head for other classes is left out."""
        heads = {layer.name for layer in network.layers if isinstance(layer, SoftMax)}
        matched, other_classes = {}, self.classes not in (None, classes)
        for name in network.parameters.keys() & self.arrays.keys():
            array, shape = self.arrays[name].astype(np.float32), network.parameters[name].shape
            if network.parameters[name].layer in heads and (other_classes or array.shape != shape):
                continue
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
        # ResNet-18's names are all among ResNet-34's, so what is left over matters too.
        filters = {name for name, array in self.arrays.items() if array.ndim > 2}
        unused = sorted(filters - network.parameters.keys())
        if unused or not matched:
            example = (unused or sorted(self.arrays) or ["any tensor"])[0]
            problem = f"these weights are another network's: this one has no place for `{example}`"
            raise config.error("train.weights", problem)
        return matched


def load_pretrained(config: Config, name: str) -> Pretrained:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    if Path(name).exists():
        return _from_file(find_model(name))
    if not HUB_NAME.fullmatch(name) or Path(name).parent.is_dir():  # a mistyped path stays here
        raise config.error("train.weights", f"`{name}` is neither a file nor a model on the hub")
    import huggingface_hub as hub

    try:
        weights = Path(hub.hf_hub_download(name, "model.safetensors"))
        settings = json.loads(Path(hub.hf_hub_download(name, "config.json")).read_bytes())
    except Exception as error:  # its HTTP client's errors have no common base
        cause = str(error).strip().splitlines()[0]
        raise Failure(
            f"`{name}` is not a file, and the Hugging Face hub does not give it: {cause}"
        ) from error
    known = settings.get("pretrained_cfg", {})
    return Pretrained(
        read_tensors(weights)[1], tuple(known.get("mean", ())), tuple(known.get("std", ()))
    )


def _from_file(path: Path) -> Pretrained:
    metadata, arrays = read_tensors(path)
    if metadata.get("format") != "cudacnn":
        return Pretrained(arrays)
    checkpoint = verified(path, metadata, arrays)
    record = checkpoint.record
    weights = {name: array for name, array in arrays.items() if ":" not in name}
    preprocessing = record.preprocessing
    return Pretrained(
        weights, preprocessing.mean, preprocessing.std, record.classes, checkpoint.provenance
    )
