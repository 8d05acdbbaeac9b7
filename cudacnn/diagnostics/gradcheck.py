"""One fixed batch through a network's training step, for checking gradients and kernels."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import Struct

from cudacnn.config import AugmentOptions
from cudacnn.data import Preprocessing
from cudacnn.inference.voting import VotingViews
from cudacnn.kernels import random
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.ops import Program
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import Network
from cudacnn.layers.plan import OptimizerSpec, State, StepOptions, TrainingPlan
from cudacnn.pipeline.transforms import InputTransform

Arrays = Mapping[str, np.ndarray]
# Tried in turn. A smaller step is less likely to cross a kink, but has more rounding error.
STEP_SIZES = (1e-6, 1e-7, 1e-8)


class FixedBatch:
    """Computes the loss and all gradients on `images`, with no preprocessing and no update."""

    def __init__(
        self,
        network: Network,
        backend: Backend,
        images: np.ndarray,
        labels: np.ndarray,
        fused: bool = True,
    ) -> None:
        self.backend, count, channels = backend, len(images), images.shape[4]
        self.names = [name for name, p in network.parameters.items() if p.kind != "statistic"]
        optimizer_specs = dict.fromkeys(self.names, OptimizerSpec("sgd", 0))
        self.state = State(network, backend.precision, optimizer_specs)
        unchanged = Preprocessing(
            shape=images.shape[1:], dtype="float32", full_scale=1.0, fit="crop",
            mean=(0.0,) * channels, std=(1.0,) * channels,
        )  # fmt: skip
        transform = InputTransform(unchanged, AugmentOptions())
        stored = Tensor("images", images.shape, np.dtype(np.float32), (), True, images)
        self.plan = TrainingPlan(
            self.state, transform.source(stored, False), StepOptions(count, 1, fused=fused)
        )
        self.program: Program = self.state.casts + self.plan.gradients(network.parameters)
        [self._run] = backend.load([self.program])

        rows = [np.zeros_like(backend.read(queue)()) for queue in self.plan.queues]
        step, targets, views, _ = rows
        step["live"], targets["key"] = count, random.derive(0, np.arange(count))
        targets["labels"][..., 0], targets["weights"][..., 0] = labels, 1 / count
        views[...] = VotingViews.of(transform, None).views[0]
        views["image"][..., 0] = np.arange(count)
        for queue, row in zip(self.plan.queues, rows, strict=True):
            backend.write(queue, row)

    def loss(self, values: Arrays) -> float:
        self.state.upload(self.backend, values)
        self.backend.write(self.plan.cursor, np.zeros(1, np.int32))
        self._run()
        terms = [self.backend.read(log)()[..., 0] for log in self.plan.head_logs]
        terms += [self.backend.read(log)() for log in self.plan.penalty_logs]
        return float(sum(term.sum() for term in terms))

    def gradients(self, values: Arrays) -> dict[str, np.ndarray]:
        self.loss(values)
        tensors = self.state.by_name(self.state.gradients)
        parameters = self.state.network.parameters
        return {
            name: parameters[name].to_saved(self.backend.read(tensors[name])())
            for name in self.names
        }


class Derivative(Struct, frozen=True):
    """The loss's directional derivative for one parameter, computed in two ways."""

    name: str
    analytic: float
    numeric: float

    @property
    def error(self) -> float:
        """Relative, except below 1e-4, where finite differences have too few correct digits."""
        return abs(self.analytic - self.numeric) / max(abs(self.analytic), abs(self.numeric), 1e-4)


def finite_differences(
    reference: FixedBatch, values: Arrays, gradients: Arrays, tolerance: float
) -> Iterator[Derivative]:
    """Checks each parameter along one direction, so the cost does not grow with its size.

    The direction mixes a random vector, which reveals terms that the gradient leaves out, with
    the gradient itself, which keeps the derivative away from zero.
    """
    rng = np.random.default_rng(0)
    for name, gradient in gradients.items():
        direction = _unit(_unit(rng.standard_normal(gradient.shape)) + 0.5 * _unit(gradient))
        analytic, tries = float((gradient * direction).sum()), []
        for step_size in STEP_SIZES:
            up, down = (
                reference.loss({**values, name: values[name] + s * direction})
                for s in (step_size, -step_size)
            )
            tries.append(Derivative(name, analytic, (up - down) / (2 * step_size)))
            if tries[-1].error <= tolerance:
                break
        yield min(tries, key=lambda derivative: derivative.error)


def _unit(array: np.ndarray) -> np.ndarray:
    return array / (np.linalg.norm(array) or 1)


def perturbed(network: Network, values: Arrays) -> dict[str, np.ndarray]:
    """Adds noise, because zero biases, zero scales and identity filters hide wrong gradients."""
    rng = np.random.default_rng(0)

    def perturb(name: str, value: np.ndarray) -> np.ndarray:
        if network.parameters[name].kind == "statistic":
            return value + rng.random(value.shape) * 0.5  # a variance must stay positive
        return value + rng.standard_normal(value.shape) * 0.1 * (value.std() or 1)

    return {name: perturb(name, value) for name, value in values.items()}
