"""A JSON Schema of a config file, made from the pydantic models, for completion in editors.

It checks one value at a time. Rules that span keys or files are left to `cudacnn check`.
"""

from typing import Any

from pydantic.json_schema import models_json_schema

from cudacnn.config.blocks import MAX_LAYERS, shipped_blocks
from cudacnn.config.files import BY_BACKBONE_SECTIONS, recipe_names
from cudacnn.config.hub import BACKBONES
from cudacnn.config.schema import Sections
from cudacnn.layers import LAYER_TYPES
from cudacnn.layers.options import Options

Schema = dict[str, Any]

NAME = {"type": ["string", "number"]}
NULL = {"type": "null"}
ARGUMENT = {"type": "string", "pattern": r"\$"}  # such as `4 * $width`, within a block
INPUTS = {"anyOf": [NAME, {"type": "array", "items": NAME}]}
STRUCTURE: Schema = {
    "name": NAME,
    "input": INPUTS,
    "inputs": INPUTS,
    "repeat": {"type": "integer", "minimum": 1, "maximum": MAX_LAYERS},
    "first": {"type": "object", "description": "What differs in the first of the repeats"},
    "when": {"type": "boolean"},
}


def json_schema() -> Schema:
    models: list[type[Options]] = [Sections, *LAYER_TYPES.values()]
    _, generated = models_json_schema([(model, "validation") for model in models])
    definitions = generated["$defs"]
    for name, model in definitions.items():
        if name not in LAYER_TYPES:
            _allow_partial(model)
    for name, shipped in shipped_blocks().items():
        arguments = shipped.plain()["arguments"]
        defaults = {key: {"default": value} for key, value in arguments.items()}
        definitions[name] = {"type": "object", "properties": defaults}
    kinds = [*LAYER_TYPES, *shipped_blocks()]
    for kind in kinds:
        _as_entry(definitions[kind])
    definitions["layer"] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": _text_such_as(kinds)},
        "allOf": [
            {
                "if": {"properties": {"type": {"const": kind}}, "required": ["type"]},
                "then": {"$ref": f"#/$defs/{kind}"},
            }
            for kind in kinds
        ],
    }
    edits = {"type": "object", "description": "Changes to the layers that `extends` brings"}
    layers = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/layer"}}, edits]}
    block = {
        "type": "object",
        "properties": {"arguments": {"type": "object"}, "layers": layers},
        "additionalProperties": False,
    }
    root = definitions["Sections"]
    names, recipes = _text_such_as(list(BACKBONES)), _text_such_as(recipe_names())
    for_backbones = {
        "type": "object",
        "required": ["match"],
        "properties": {"match": {"anyOf": [names, {"type": "array", "items": names}]}}
        | {"teacher": {"type": "boolean"}}
        | {section: root["properties"][section] for section in BY_BACKBONE_SECTIONS},
        "additionalProperties": False,
    }
    root["properties"] |= {
        "by_backbone": {
            "description": "Settings for some of the pretrained backbones.",
            "type": ["array", "null"],
            "items": for_backbones,
        },
        "extends": {"description": "A recipe or file to start from."} | recipes,
        "network": {"description": "The layers.", "anyOf": [layers, recipes]},
        "blocks": {
            "description": "Groups of layers that the network can use by name.",
            "type": ["object", "null"],
            "additionalProperties": block,
        },
    }
    del definitions["Sections"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "cudacnn config",
        "description": "See docs/config.md",
        "$defs": definitions,
    }


def _allow_partial(model: Schema) -> None:
    """Makes every key optional and nullable, since `extends` may supply it and null resets it."""
    model.pop("required", None)
    for key, value in model["properties"].items():
        # A mapping in the place of a list of mappings edits its items by position.
        for item in filter(None, (arm.get("items") for arm in value.get("anyOf", [value]))):
            if "$ref" in item:
                value = _either(value, {"type": "object", "additionalProperties": item})
        model["properties"][key] = _either(value, NULL)


def _as_entry(layer: Schema) -> None:
    """Gives a layer's schema the keys of STRUCTURE, and lets any value be a block's argument."""
    keys = layer["properties"] | STRUCTURE
    layer["properties"] = {key: _either(keys[key], ARGUMENT) for key in keys}
    layer["properties"]["type"] = {"description": layer.get("description", "")}  # for editors
    layer["required"] = [key for key in layer.get("required", []) if key not in STRUCTURE]
    layer["additionalProperties"] = False


def _either(schema: Schema, other: Schema) -> Schema:
    """A schema that accepts both. The default and description stay on top, where editors look."""
    shown: Schema = {key: schema[key] for key in ("default", "description") if key in schema}
    rules = {key: value for key, value in schema.items() if key not in (*shown, "title")}
    arms = rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]
    return {"anyOf": arms if other in arms else [*arms, other], **shown}


def _text_such_as(words: list[str]) -> Schema:
    """A schema for any text, for which editors offer these words."""
    return {"anyOf": [{"enum": words}, {"type": "string"}]}
