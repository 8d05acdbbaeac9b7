"""From a YAML file and its overrides to a checked `Config`."""

from cudacnn.config.files import find_config, recipe_names, source_of
from cudacnn.config.load import load_config, parse_config, saved_config
from cudacnn.config.schema import AugmentOptions, Config, TrainOptions, VoteOptions

__all__ = [
    "AugmentOptions", "Config", "TrainOptions", "VoteOptions",
    "find_config", "load_config", "parse_config", "recipe_names", "saved_config", "source_of",
]  # fmt: skip
