"""What can be counted: a workload, a recipe or config, or the three passes of one layer."""

import re
from collections.abc import Sequence

from msgspec import Struct

from benchmarks.workloads import WORKLOADS
from cudacnn.config import Config, load_config, parse_config
from cudacnn.data import Dataset
from cudacnn.data.synthetic import dataset_like, noise
from cudacnn.kernels.ops import Op

LAYERS = {
    "depthwise7": "256x56x128:type: Conv, kernel: 7, padding: 3, groups: 128",
    "grouped32": "256x56x128:type: Conv, kernel: 3, padding: 1, groups: 32",
    "dense3": "256x56x128:type: Conv, kernel: 3, padding: 1",
}
# The layer in front has weights, so that the counted layer's input needs a gradient.
AROUND_A_LAYER = """
data: {{}}
network:
  - {{name: before, type: NIN, channels: {channels}}}
  - {{name: layer, {options}}}
  - {{type: SoftMax, bias: false}}
train: {{batch_size: {batch}, lr: 1e-4}}
"""


class Subject(Struct, frozen=True):
    config: Config
    dataset: Dataset
    one_layer: bool = False

    def includes(self, op: Op) -> bool:
        """Whether to count an operation. Of one layer, only its output and gradients count."""
        its_own = re.compile(r"layer$|layer\..+:gradient|before:gradient")
        return not self.one_layer or any(its_own.match(tensor.name) for tensor in op.writes())


def find_subject(name: str, overrides: Sequence[str]) -> Subject:
    if name in WORKLOADS:
        return Subject(WORKLOADS[name].config(*overrides), WORKLOADS[name].dataset())
    if layer := re.fullmatch(r"(\d+)x(\d+)x(\d+):(.+)", LAYERS.get(name, name)):
        batch, side, channels = map(int, layer.groups()[:3])
        options = layer[4]
        if "type: Conv" in options:
            defaults = {"channels": channels, "bias": "false"}
            options += "".join(f", {k}: {v}" for k, v in defaults.items() if k not in options)
        text = AROUND_A_LAYER.format(batch=batch, channels=channels, options=options)
        return Subject(parse_config(text, overrides=overrides), noise(batch, side, 3, 2), True)
    config = load_config(name, overrides)
    return Subject(config, dataset_like(config.data))
