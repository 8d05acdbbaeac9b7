"""From a network to programs: lower, fuse, differentiate, fuse again, update."""

from cudacnn.layers.plan.inference import InferencePlan
from cudacnn.layers.plan.state import OptimizerSpec, State
from cudacnn.layers.plan.training import Phase, StepOptions, TrainingPlan

__all__ = ["InferencePlan", "OptimizerSpec", "Phase", "State", "StepOptions", "TrainingPlan"]
