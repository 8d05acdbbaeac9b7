"""From a network to programs: differentiate the primitives, lower them, fuse, and update."""

from cudacnn.layers.plan.inference import InferencePlan
from cudacnn.layers.plan.state import OptimizerSpec, State
from cudacnn.layers.plan.training import Phase, StepOptions, TrainingPlan

__all__ = ["InferencePlan", "OptimizerSpec", "Phase", "State", "StepOptions", "TrainingPlan"]
