"""Loads recipes on this process's GPU, without their data.

Over the stand-in, capturing a program checks each of its launches against the real cubin:

    python -m tests.emulator --through-cupy --dry --card t4 --module tests.emulator.standin.recipes
"""

import argparse

from cudacnn.config import load_config, recipe_names
from cudacnn.data.synthetic import dataset_like
from cudacnn.system.devices import open_device
from cudacnn.training.step.engine import Engine
from tests.emulator.standin.install import install

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=recipe_names())
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, calls = parser.parse_args(), install().calls
    for recipe in arguments.recipes:
        config, before = load_config(recipe, arguments.set), calls["cuLaunchKernel"]
        backend = open_device("cuda", config.train)
        backend.load(Engine(config, dataset_like(config.data), backend.precision, False).programs)
        print(f"{recipe}: {calls['cuLaunchKernel'] - before} launches on {backend.description}")
