"""The LR schedule and parameter groups: which parameters train at each step, at what rate."""

import fnmatch
import functools
import itertools
import math
from typing import Any

import numpy as np
from msgspec import Struct

from cudacnn.config import Config
from cudacnn.config.schema import Group, Part
from cudacnn.kernels import records
from cudacnn.layers import Network
from cudacnn.layers.options import Tuning
from cudacnn.layers.parameters import Parameter
from cudacnn.layers.plan import OptimizerSpec
from cudacnn.training.step.parts import frozen_parts, parts_of

DEFAULT_EPOCHS, MIN_EPOCHS = 10, 5


class ParameterGroup(Struct, frozen=True):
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
        self.steps = len(self.bounds) - 1  # per epoch
        self.epochs = train.epochs or self._default_epochs()
        self.total = self.epochs * self.steps
        self.groups: list[ParameterGroup] = []
        self.optimizer_specs: dict[str, OptimizerSpec] = {}
        self._spans: dict[str, range] = {}
        self._parts, self.frozen_parts = parts_of(network), frozen_parts(train, images)
        for index, group in enumerate(train.groups):
            # A group that names only parts is written for any network, and some lack a part.
            if group.part and group.match == "*":
                continue
            if not any(
                _matches(group, p, self._parts[p.layer]) for p in network.parameters.values()
            ):
                example = next(iter(network.parameters))
                problem = f"this group matches no parameter; their names are like `{example}`"
                raise config.error(f"train.groups.{index}", problem)
        for parameter in network.parameters.values():
            self._add_parameter(config, parameter)
        if not self.optimizer_specs:
            raise config.error("train", "every parameter is frozen, so there is nothing to train")
        changes = {step for span in self._spans.values() for step in (span.start, span.stop)}
        self._sizes = [(round(s.stop * self.total), s.size) for s in config.augment.sizes]
        changes |= {stop for stop, _ in self._sizes}
        self.phase_starts = sorted({0, *changes} - {self.total})

    def _default_epochs(self) -> int:
        schedule, min_steps = self.options.schedule, self.options.min_steps
        if min_steps:
            return max(MIN_EPOCHS, math.ceil(min_steps / self.steps))
        return sum(s.epochs for s in schedule) if isinstance(schedule, list) else DEFAULT_EPOCHS

    def _add_parameter(self, config: Config, parameter: Parameter) -> None:
        """A group's settings override the `train` section's, and a layer's override both."""
        train = self.options
        own = {key: getattr(parameter.tuning, key) for key in Tuning.model_fields}
        if parameter.kind == "bias":
            own["weight_decay"] = None
        part = self._parts[parameter.layer]
        chosen: dict[str, Any] = {"frozen": part in self.frozen_parts}
        for settings in (*(dict(g) for g in train.groups if _matches(g, parameter, part)), own):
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
        group = ParameterGroup(rate, chosen.get("momentum"), start, stop)
        if group not in self.groups:
            self.groups.append(group)
        self.optimizer_specs[parameter.name] = OptimizerSpec(
            optimizer, self.groups.index(group), decay
        )

    def trainable(self, step: int) -> set[str]:
        return {name for name, span in self._spans.items() if step in span}

    def input_size(self, step: int) -> float | None:
        """That step's `size` under progressive resizing; None at full size."""
        return next((size for stop, size in self._sizes if step < stop), None)

    def phase(self, step: int) -> range:
        """The steps around this one that have the same trainable parameters and input size."""
        spans = itertools.pairwise([*self.phase_starts, self.total])
        return next(range(start, stop) for start, stop in spans if step < stop)

    def rate(self, step: int) -> float:
        """The learning rate of parameters whose rate no group or layer overrides."""
        factor, _ = self.schedule(np.array([step]), self.total)
        return float(factor[0]) * self.options.base_rate

    def rates(self, steps: np.ndarray) -> np.ndarray:
        """Steps x groups of RATE records."""
        rates = np.zeros((len(steps), len(self.groups)), records.RATE)
        for column, group in zip(rates.T, self.groups, strict=True):
            length = max(group.stop - group.start, 1)
            taken = (steps - group.start).clip(0, length - 1)
            factor, momentum = self.schedule(taken, length)
            column["rate"] = group.rate * factor
            column["momentum"] = momentum = momentum if group.momentum is None else group.momentum
            column["bias_correction1"] = 1 / (1 - momentum ** (taken + 1))
            column["bias_correction2"] = 1 / (1 - self.options.beta2 ** (taken + 1))
            column["renormalize"] = _is_due(taken, length, self.options.muon.renormalize)
        return rates

    def schedule(self, taken: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray | float]:
        """The multiplier of the base rate, and the momentum, after `taken` of `length` steps."""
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

    def ema_decays(self, steps: np.ndarray) -> np.ndarray:
        """Each step's EMA decay. It warms up, so that the random start soon leaves the average."""
        return np.minimum(self.options.average, steps / (steps + 9))


def _matches(group: Group, parameter: Parameter, part: Part) -> bool:
    if group.part and part not in ([group.part] if isinstance(group.part, str) else group.part):
        return False
    patterns = [group.match] if isinstance(group.match, str) else group.match
    names = parameter.name, parameter.layer
    named = any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)
    return named and group.kind in (None, parameter.kind)


def _is_due(taken: np.ndarray, length: int, interval: int | list[int]) -> np.ndarray:
    """Whether each step falls on the interval: a number, 0 for never, or its first and last values.

    It depends only on the step's number, so a resumed run needs no counter.
    """
    if isinstance(interval, list):
        return _steps_at_changing_intervals(length, *interval)[taken]
    return taken % interval == 0 if interval else np.zeros(len(taken), bool)


@functools.cache
def _steps_at_changing_intervals(length: int, first: int, last: int) -> np.ndarray:
    due, step = np.zeros(length, bool), 0
    while step < length:
        due[step] = True
        step += round(first + (last - first) * step / length)
    return due


def _batch_bounds(images: int, batch: int) -> np.ndarray:
    """Where each batch starts, and where the last one ends.

    A tiny last batch would give a noisy gradient and poor batch-norm statistics. So if it is under
    half full, the last two batches split their images evenly.
    """
    bounds = np.append(np.arange(0, images, batch), images)
    if len(bounds) > 2 and 2 * (images - bounds[-2]) < batch:
        bounds[-2] = (bounds[-3] + images + 1) // 2
    return bounds
