"""Converts a CUDA-CNN config to YAML, and checks that the result builds."""

import math
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import Config, parse_config
from cudacnn.convert import settings
from cudacnn.convert.data import Data, choose_data
from cudacnn.convert.graph import OldLayer, connect
from cudacnn.convert.network import Translator
from cudacnn.convert.syntax import read_blocks
from cudacnn.data.limits import MAX_CLASSES
from cudacnn.layers import Network
from cudacnn.pipeline.network import build_network
from cudacnn.pipeline.transforms import InputTransform

MAX_CHANNELS = 4096


class Conversion(Struct, frozen=True):
    text: str
    config: Config
    network: Network
    data: Data
    layers: dict[str, OldLayer]
    notes: list[str]  # what changed, and why


def convert_config(
    old: Path,
    new: Path,
    given_data: str | Path | None = None,
    reader: str | None = None,
    as_trained: bool = False,
) -> Conversion:
    """Converts the config `old`, and writes nothing: `new` only names the result.

    See Translator for `as_trained`.
    """
    top, blocks = read_blocks(old)
    layers = connect(top, blocks)
    notes: list[str] = []
    heads = [layer for layer in layers.values() if layer.kind == "SOFTMAX"]
    counts = [head.block.whole("NUM_CLASSES", 2, MAX_CLASSES + 1) for head in heads]
    channels = top.whole("CHANNELS", below=MAX_CHANNELS)
    data = choose_data(channels, counts[-1], given_data, reader, notes)
    depth, height, width, found = data.preprocessing.shape
    if (depth, found) != (1, channels) or (isinstance(given_data, str) and channels not in (1, 3)):
        raise top.error("CHANNELS", f"{given_data} does not hold images of {channels} channel(s)")
    for head, count in zip(heads, counts, strict=True):
        if count != len(data.classes):
            notes.append(f"{head.name}: the data's {len(data.classes)} classes replace its {count}")
    if len(heads) > 1:
        notes.append(
            f"network: the {len(heads)} heads' losses are added, and each head votes; "
            "without --vote their probabilities are averaged"
        )

    augment = settings.augment_section(top, data, notes)
    crop = augment.get("crop", 0)
    translated = Translator(layers, (channels, height - crop, width - crop), notes, as_trained)
    train = settings.train_section(top, data, translated.entries, notes)
    vote = settings.vote_section(top, data, train["epochs"], notes)
    settings.note_switches(top, notes)
    notes += [
        f"{block.settings[key].place}: {block.subject}`{key}` is unknown there, and left out"
        for block in (top, *blocks)
        for key in block.unused_keys()
    ]

    sections = {"augment": augment, "train": train, "vote": vote}
    text = (
        f"# Converted from a CUDA-CNN config.\ndata: {_flow(data.section)}network:\n"
        + "".join(f"  - {_flow(entry)}" for entry in translated.entries)
        + "".join(f"{key}: {_flow(section)}" for key, section in sections.items() if section)
    )
    places = {f"network.{index}": place for index, place in enumerate(translated.places)}
    config = replace(parse_config(text, new.stem, source=str(new.resolve())), places=places)
    network = build_network(
        config, InputTransform(data.preprocessing, config.augment), len(data.classes)
    )
    return Conversion(text, config, network, data, layers, notes)


def _flow(mapping: dict[str, Any]) -> str:
    return yaml.safe_dump(
        {key: _tidy(value) for key, value in mapping.items()},
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )


def _tidy(value: Any) -> Any:
    """Rounds floats to float32's seven digits."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(f"{value:.7g}")
    return [_tidy(item) for item in value] if isinstance(value, list) else value
