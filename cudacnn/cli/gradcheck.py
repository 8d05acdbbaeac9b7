import argparse

import numpy as np

from cudacnn.cli.arguments import add_config, add_device
from cudacnn.config import load_config
from cudacnn.data.classes import rarest_labels
from cudacnn.data.load import load_dataset
from cudacnn.diagnostics.gradcheck import Derivative, FixedBatch, finite_differences, perturbed
from cudacnn.errors import Failure
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.system.console import progress_bar, say, table
from cudacnn.system.devices import open_device
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.weights.starting import normalised

IMAGES = 4
TOLERANCES = {"fp64": 1e-4, "fp32": 2e-2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    overrides = [*arguments.overrides, f"train.batch_size={IMAGES}"]
    config = load_config(arguments.config, overrides)
    exact = CpuBackend("fp64")
    device = open_device(arguments.device, config.train.model_copy(update={"precision": "fp32"}))
    device = exact if isinstance(device, CpuBackend) else device
    say(f"device: {device.description}")
    dataset = load_dataset(config.data)
    engine = plan_engine(config, dataset, exact)
    network, samples = engine.network, dataset.train.spread(IMAGES)
    images = normalised(dataset, samples)[:, *map(slice, engine.transform.grid)]
    # A flat background causes ties in max pooling, where the loss is not differentiable.
    images += np.random.default_rng(0).normal(0, 0.01, images.shape)
    values = perturbed(network, network.initial_values(config.train.seed, lambda: images))
    labels = rarest_labels(dataset.train.labels)[samples] % len(dataset.classes)  # one for each
    reference, tested = (
        FixedBatch(network, backend, images, labels) for backend in (exact, device)
    )
    gradients, tolerance, derivatives = tested.gradients(values), TOLERANCES[device.precision], []
    with progress_bar(len(gradients), "parameters") as bar:
        for derivative in finite_differences(reference, values, gradients, tolerance):
            derivatives.append(derivative)
            bar.update()
    rows = [_row(derivative, tolerance) for derivative in derivatives]
    print(table(["parameter", "gradient", "finite difference", "error", ""], rows))
    if wrong := [row[0] for row in rows if row[-1] != "ok"]:
        raise Failure(f"the gradients of {', '.join(wrong)} are off by more than {tolerance:g}")
    print(f"all {len(rows)} gradients agree with finite differences")


def _row(derivative: Derivative, tolerance: float) -> list[str]:
    figures = f"{derivative.analytic:.6e}", f"{derivative.numeric:.6e}", f"{derivative.error:.1e}"
    return [derivative.name, *figures, "ok" if derivative.error <= tolerance else "WRONG"]
