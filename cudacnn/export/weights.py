"""A model's weights alone, as safetensors in PyTorch's names and layouts."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from cudacnn.inference.model import Model

PRODUCER = {"producer": "cudacnn"}


def to_safetensors(model: Model) -> bytes:
    arrays = {
        name: np.ascontiguousarray(model.checkpoint.arrays[name])
        for name in model.network.parameters
    }
    for name in [name for name in arrays if name.endswith(".running_mean")]:
        # PyTorch's BatchNorm has this counter in its state, though a momentum leaves it unused.
        arrays[name.removesuffix("running_mean") + "num_batches_tracked"] = np.zeros((), np.int64)
    metadata = {
        "format": "pt",  # Hugging Face's loaders require it
        "classes": json.dumps(model.classes),
        "preprocessing": model.preprocessing.model_dump_json(),
    }
    return safetensors.numpy.save(arrays, metadata | PRODUCER)


def is_exported_weights(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return PRODUCER.items() <= (file.metadata() or {}).items()
    except (safetensors.SafetensorError, OSError):
        return False
