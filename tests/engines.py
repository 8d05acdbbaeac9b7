"""Engines for the recipes and the benchmarks' workloads, planned for a GPU on made-up images."""

from benchmarks.workloads import WORKLOADS
from cudacnn.config import load_config
from cudacnn.data.synthetic import dataset_like
from cudacnn.training.step.engine import Engine


def engine_of(recipe):
    config = load_config(recipe)
    return Engine(config, dataset_like(config.data), "bf16", streams=False)


def step_of(workload, *overrides):
    config, dataset = WORKLOADS[workload].config(*overrides), WORKLOADS[workload].dataset()
    return Engine(config, dataset, "bf16", streams=False).last_phase.step
