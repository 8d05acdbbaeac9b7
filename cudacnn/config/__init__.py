"""From a YAML file and its overrides to a checked `Config`."""

from cudacnn.config.load import (
    find_config,
    load_config,
    parse_config,
    recipe_names,
    saved_config,
    source_of,
)
from cudacnn.config.schema import AugmentOptions, Config, TrainOptions, VoteOptions

__all__ = [
    "AugmentOptions", "Config", "TrainOptions", "VoteOptions",
    "find_config", "load_config", "parse_config", "recipe_names", "saved_config", "source_of",
]  # fmt: skip
