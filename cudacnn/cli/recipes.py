import argparse
import json

from cudacnn.config.document import suggestion
from cudacnn.config.files import RECIPES, recipe_names
from cudacnn.config.json_schema import json_schema
from cudacnn.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="print this recipe's YAML")
    parser.add_argument(
        "--schema", action="store_true", help="print a JSON Schema of configs, for editors"
    )


def run(arguments: argparse.Namespace) -> None:
    name = arguments.name
    texts = {each: (RECIPES / f"{each}.yaml").read_text("utf-8") for each in recipe_names()}
    if arguments.schema:
        if name:
            raise InputError("--schema describes every config, so it takes no NAME")
        print(json.dumps(json_schema(), indent=1))
    elif name is None:
        width = max(map(len, texts))
        for each, text in texts.items():  # a recipe's first line is a comment that describes it
            print(f"{each:{width}}  {text.splitlines()[0].strip('# .')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise InputError(f"there is no recipe called `{name}`{suggestion(name, texts)}")
