"""What happens at each step of a run: which images, which parameters, at what rates."""

import fnmatch
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudacnn.config import Config
from cudacnn.config.schema import Group
from cudacnn.kernels import records
from cudacnn.layers import Network
from cudacnn.layers.options import Tuning
from cudacnn.layers.parameters import Parameter
from cudacnn.layers.plan import OptimizerSpec

USUAL_EPOCHS, FEWEST_EPOCHS = 10, 5


@dataclass(frozen=True)
class ParameterGroup:
    """A rate and momentum (None for the schedule's), over the steps from `start` up to `stop`."""

    rate: float
    momentum: float | None
    start: int
    stop: int


class LrSchedule:
    def __init__(self, config: Config, network: Network, images: int) -> None:
        self.options = train = config.train
        self.images, self.batch = images, min(train.batch_size, images)
        self.bounds = _batch_bounds(images, self.batch)
        self.steps = len(self.bounds) - 1  # an epoch
        self.epochs = train.epochs or self._default_epochs()
        self.total = self.epochs * self.steps
        self.paces: list[ParameterGroup] = []
        self.optimizer_specs: dict[str, OptimizerSpec] = {}
        self._spans: dict[str, range] = {}
        for index, group in enumerate(train.groups):
            if not any(_matches(group, parameter) for parameter in network.parameters.values()):
                example = next(iter(network.parameters))
                problem = f"this group matches no parameter; their names are like `{example}`"
                raise config.error(f"train.groups.{index}", problem)
        for parameter in network.parameters.values():
            self._enrol(config, parameter)
        if not self.optimizer_specs:
            raise config.error("train", "every parameter is frozen, so there is nothing to train")
        changes = {step for span in self._spans.values() for step in (span.start, span.stop)}
        self.phase_starts = sorted({0, *changes} - {self.total})

    def _default_epochs(self) -> int:
        schedule, min_steps = self.options.schedule, self.options.min_steps
        if min_steps:
            return max(FEWEST_EPOCHS, math.ceil(min_steps / self.steps))
        return sum(s.epochs for s in schedule) if isinstance(schedule, list) else USUAL_EPOCHS

    def _enrol(self, config: Config, parameter: Parameter) -> None:
        """Groups overrule the `train` section, and a layer has the last word."""
        train = self.options
        own = {key: getattr(parameter.tuning, key) for key in Tuning.model_fields}
        if parameter.kind == "bias":
            own["weight_decay"] = None
        chosen: dict[str, Any] = {}
        for settings in (*(dict(g) for g in train.groups if _matches(g, parameter)), own):
            chosen |= {key: value for key, value in settings.items() if value is not None}
        if chosen.get("frozen"):
            return
        start = round(chosen.get("start", 0) * self.total)
        stop = round(chosen.get("stop", 1) * self.total)
        self._spans[parameter.name] = range(start, stop)
        if parameter.kind == "statistic":
            return
        optimizer = chosen.get("optimizer", train.optimizer)
        if optimizer == "muon" and not (parameter.is_matrix and parameter.kind == "weight"):
            optimizer = "nesterov"
        decays = parameter.kind == "weight" or optimizer == "sdca"
        decay = chosen.get("weight_decay", train.weight_decay if decays else 0.0)
        if optimizer == "sdca" and not decay:
            raise config.error("train.optimizer", f"`sdca` needs a decay for `{parameter.name}`")
        rate = chosen.get("lr", train.base_rate) * chosen.get("lr_scale", 1)
        pace = ParameterGroup(rate, chosen.get("momentum"), start, stop)
        if pace not in self.paces:
            self.paces.append(pace)
        self.optimizer_specs[parameter.name] = OptimizerSpec(
            optimizer, self.paces.index(pace), decay
        )

    def learning(self, step: int) -> set[str]:
        return {name for name, span in self._spans.items() if step in span}

    def phase(self, step: int) -> range:
        """The steps around this one in which the same parameters learn."""
        spans = itertools.pairwise([*self.phase_starts, self.total])
        return next(range(start, stop) for start, stop in spans if step < stop)

    def rate(self, step: int) -> float:
        """Of parameters that no group or layer gives a pace of their own."""
        share, _ = self.schedule(np.array([step]), self.total)
        return float(share[0]) * self.options.base_rate

    def rates(self, steps: np.ndarray) -> np.ndarray:
        """Steps x groups of RATE records."""
        rates = np.zeros((len(steps), len(self.paces)), records.RATE)
        for column, pace in zip(rates.T, self.paces, strict=True):
            length = max(pace.stop - pace.start, 1)
            taken = (steps - pace.start).clip(0, length - 1)
            factor, momentum = self.schedule(taken, length)
            column["rate"] = pace.rate * factor
            column["momentum"] = momentum = momentum if pace.momentum is None else pace.momentum
            column["bias_correction1"] = 1 / (1 - momentum ** (taken + 1))
            column["bias_correction2"] = 1 / (1 - self.options.beta2 ** (taken + 1))
        return rates

    def schedule(self, taken: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray | float]:
        """The share of the base rate, and the momentum, after `taken` of `length` steps."""
        train = self.options
        warm = round(train.warmup * length)
        ramp = np.minimum((taken + 1) / max(warm, 1), 1)
        if isinstance(train.schedule, list):
            ends = np.cumsum([stage.epochs for stage in train.schedule], dtype=float)
            stage = np.searchsorted(ends * length, taken * ends[-1], side="right")
            rates = np.array([s.lr for s in train.schedule]) / (train.base_rate or 1)
            momenta = [train.momentum if s.momentum is None else s.momentum for s in train.schedule]
            return ramp * rates[stage], np.array(momenta)[stage]
        elapsed = (taken - warm).clip(0) / max(length - warm, 1)
        shapes = {"cosine": (1 + np.cos(np.pi * elapsed)) / 2, "linear": 1 - elapsed}
        return ramp * shapes.get(train.schedule, 1), train.momentum

    def average_shares(self, steps: np.ndarray) -> np.ndarray:
        """The average forgets quickly at first, or it would long remember the random start."""
        return np.minimum(self.options.average, steps / (steps + 9))


def _matches(group: Group, parameter: Parameter) -> bool:
    patterns = [group.match] if isinstance(group.match, str) else group.match
    names = parameter.name, parameter.layer
    named = any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)
    return named and group.kind in (None, parameter.kind)


def _batch_bounds(images: int, batch: int) -> np.ndarray:
    """A last batch of a few images would be a noisy step, and a worse batch norm: where it is
    under half full, it shares evenly with the one before."""
    bounds = np.append(np.arange(0, images, batch), images)
    if len(bounds) > 2 and 2 * (images - bounds[-2]) < batch:
        bounds[-2] = (bounds[-3] + images + 1) // 2
    return bounds
