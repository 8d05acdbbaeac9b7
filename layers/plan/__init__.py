"""From a network to programs: differentiate the primitives, lower them, fuse, and update."""

from cudacnn.layers.plan.inference import InferencePlan
from cudacnn.layers.plan.state import OptimizerSpec, State
from cudacnn.layers.plan.training import Phase, StepOptions, TrainingPlan
from cudacnn.layers.plan.trunk import CachedFeatures, Source, Trunk, frozen_trunk

__all__ = [
    "CachedFeatures", "InferencePlan", "OptimizerSpec", "Phase", "Source", "State", "StepOptions",
    "TrainingPlan", "Trunk", "frozen_trunk",
]  # fmt: skip
