"""The tensors that training updates on the device, and their names in a checkpoint."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
from msgspec import Struct

from cudacnn.kernels import ops, records
from cudacnn.kernels.backend import HALF_PRECISIONS, Backend, Precision
from cudacnn.kernels.tensor import Arena, Real, Tensor, constant
from cudacnn.layers.network import Network
from cudacnn.layers.options import Optimizer
from cudacnn.layers.parameters import Weights

LOSS_SCALE_KEY = "loss_scale:state"
# The loss is a mean, so the logits' gradients are at most about 1 / batch. Scaled to this size,
# the gradients behind them can grow 256-fold before they overflow fp16.
SCALED_LOGIT_GRADIENT = 256


class OptimizerSpec(Struct, frozen=True):
    """How one parameter learns. `group` is its row of the step's rates."""

    optimizer: Optimizer
    group: int
    decay: float = 0.0


class State:
    """Weights and optimiser state; without `optimizer_specs`, the weights alone.

    With `averaged`, the weights that are tested and saved are the EMA of the trained ones.
    """

    def __init__(
        self,
        network: Network,
        precision: Precision,
        optimizer_specs: Mapping[str, OptimizerSpec] | None = None,
        averaged: bool = False,
        batches: int = 1,
        batch_size: int = 1,
    ) -> None:
        self.network, self.optimizer_specs = network, optimizer_specs or {}
        self.precision = precision
        self.casts: list[ops.Op] = []
        self.trained, self.values, self.working = self._weights("")
        self.tested, self.average = self.trained, None
        if averaged:
            self.tested, self.average, _ = self._weights("average/")
        optimizers = {name: spec.optimizer for name, spec in self.optimizer_specs.items()}
        self.second_moment = (
            self.trained.arena_like(":second") if "adamw" in optimizers.values() else None
        )
        self.duals = {
            name: _duals_of(tensor, batches)
            for name, tensor in self.trained.full.items()
            if optimizers.get(name) == "sdca"
        }
        scales_loss = precision == "fp16" and bool(optimizers)
        self.loss_scale = _initial_loss_scale(batch_size) if scales_loss else None

    def _weights(self, prefix: str) -> tuple[Weights, Arena, Arena | None]:
        weights = Weights(self.precision, prefix)
        self.network.declare(weights)
        full, working = Arena(weights.full.values()), None
        if self.precision in HALF_PRECISIONS:
            working = Arena(weights.working.values())
            self.casts.append(ops.Cast(full, working))
        return weights, full, working

    @functools.cached_property
    def gradients(self) -> Arena:
        return self.trained.arena_like(":gradient")

    @functools.cached_property
    def momentum(self) -> Arena:
        return self.trained.arena_like(":first")

    def by_name(self, arena: Arena) -> dict[str, Tensor]:
        return dict(zip(self.trained.full, arena.parts, strict=True))

    def _saved(self) -> dict[str, tuple[str, Tensor]]:
        """Each tensor that a checkpoint holds, with the name of its parameter.

        Tensors that only resuming needs have a suffix, as in `fc.weight:first` for momentum.
        """
        roles = {"": self.tested.full, ":unaveraged": self.trained.full if self.average else {}}
        for role, arena, users in (
            (":first", self.momentum, ("sgd", "nesterov", "adamw", "muon", "normalized")),
            (":second", self.second_moment, ("adamw",)),
        ):
            names = [name for name, spec in self.optimizer_specs.items() if spec.optimizer in users]
            parts = self.by_name(arena) if arena else {}
            roles[role] = {name: parts[name] for name in names}
        return {
            name + role: (name, t) for role, named in roles.items() for name, t in named.items()
        }

    @property
    def saved_bytes(self) -> int:
        tensors = [*(tensor for _, tensor in self._saved().values()), *self.duals.values()]
        return 4 * sum(tensor.size for tensor in tensors)

    def upload(self, backend: Backend, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` must have every parameter, but may lack optimiser state. Run `casts` next."""
        parameters = self.network.parameters
        for key, (name, tensor) in self._saved().items():
            if key in arrays or tensor is self.trained.full[name]:
                array = arrays.get(key, arrays[name])
                backend.write(tensor, parameters[name].to_stored(array, tensor.shape))
        for name, tensor in self.duals.items():
            # SDCA keeps w = mean(duals) / decay.
            fresh = [self.optimizer_specs[name].decay * arrays[name]] * tensor.shape[0]
            saved = arrays.get(f"{name}:duals", fresh)
            rows = [parameters[name].to_stored(dual, tensor.shape[1:]) for dual in saved]
            backend.write(tensor, np.stack(rows))
        if self.loss_scale and LOSS_SCALE_KEY in arrays:
            record = np.array([tuple(arrays[LOSS_SCALE_KEY])], records.LOSS_SCALE)
            backend.write(self.loss_scale, record)

    def download(
        self, backend: Backend, unchanged: Mapping[str, np.ndarray] | None = None
    ) -> Callable[[], dict[str, np.ndarray]]:
        """Queues a copy. The returned function waits for it, on any thread, as training goes on.

        The `unchanged` arrays are returned as they are, and not read from the device.
        """
        parameters, known = self.network.parameters, dict(unchanged or {})
        changed = {key: saved for key, saved in self._saved().items() if key not in known}
        reads = {key: (name, backend.read(t)) for key, (name, t) in changed.items()}
        duals = {name: backend.read(tensor) for name, tensor in self.duals.items()}
        read_loss_scale = backend.read(self.loss_scale) if self.loss_scale else None

        def finish() -> dict[str, np.ndarray]:
            arrays = {key: parameters[name].to_saved(read()) for key, (name, read) in reads.items()}
            for name, read in duals.items():
                arrays[f"{name}:duals"] = np.stack([parameters[name].to_saved(d) for d in read()])
            if read_loss_scale:
                arrays[LOSS_SCALE_KEY] = np.array(read_loss_scale().item(), np.float32)
            return known | arrays

        return finish


def _initial_loss_scale(batch_size: int) -> Tensor:
    scale = SCALED_LOGIT_GRADIENT * 2 ** round(math.log2(batch_size))
    return constant("loss_scale", np.array([(scale, 0, 0, 0)], records.LOSS_SCALE))


def _duals_of(parameter: Tensor, batches: int) -> Tensor:
    shape, padded = (batches, *parameter.shape), tuple(axis + 1 for axis in parameter.padded)
    return Tensor(f"{parameter.name}:duals", shape, Real.FULL, padded, persistent=True)
