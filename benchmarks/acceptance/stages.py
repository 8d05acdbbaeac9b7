"""The checks of each stage, in order of worth. The checks of one group run side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.acceptance.runner import Check

NETWORKS = ("mnist", "nin", "speedrun", "resnet18", "resnet50", "convnext_tiny", "efficientnet_b0")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Each recipe's data set, its seeds, and a voted accuracy below which training must be at fault.
RECIPES = {
    "mnist": ("mnist", 2, 0.99),
    "cifar10-fast": ("cifar10", 5, 0.93),
    "cifar10": ("cifar10", 2, 0.87),
    "cifar10-best": ("cifar10", 2, 0.93),
}
MACHINE = Check("machine", "machine.describe", limit=45)
TRAIN = "train"

Groups = list[list[Check]]


@dataclass(frozen=True)
class Setting:
    tiers: list[str]  # that the GPU has
    config: str
    data: Path | None
    profiles: str = "profiles"  # the folder for each launch's time

    @property
    def timed_tiers(self) -> list[str]:
        """The bf16 tiers, or the fp16 tier on a GPU without bf16."""
        return [tier for tier in self.tiers if tier in ("mma", "wgmma")] or self.tiers[-1:]


def correctness(setting: Setting) -> Groups:
    config, after = (setting.config,), (TRAIN,)
    return [
        [Check(TRAIN, "training.train", config)],
        [
            Check("train again", "training.train_again", config, needs=after),
            Check("accuracy beside the CPU", "training.beside_the_cpu", config, needs=after),
            Check("test --vote", "training.vote", needs=after),
            Check("resume", "training.resume", config, needs=after),
        ],
        [Check(f"doctor {tier}", "kernels.doctor", (tier,), 180) for tier in setting.tiers],
        [
            Check("kernel tests", "kernels.tests", limit=240),
            Check("NCCL", "kernels.nccl", limit=60),
        ],
        *(
            [Check(f"full-size {network}", "full_size.step", (network, setting.timed_tiers[-1]))]
            for network in NETWORKS
        ),
    ]


def sanitizer(setting: Setting) -> Groups:
    return [
        [
            Check(f"{tool} {tier}", "kernels.sanitize", (tool, tier), 480)
            for tool in SANITIZERS
            for tier in setting.tiers
        ]
    ]


def steps(setting: Setting) -> Groups:
    """Timed checks have the GPU to themselves. PyTorch's take longest, so they come last."""
    ours = [
        [Check(f"step {network} {tier}", "steps.ours", (network, tier, setting.profiles), 60)]
        for tier in setting.timed_tiers
        for network in NETWORKS
    ]
    peers = [[Check(f"step {each} PyTorch", "steps.pytorch", (each,), 240)] for each in NETWORKS]
    return ours + peers


def convolutions(setting: Setting) -> Groups:
    ours = [
        [Check(f"convolutions {tier}", "convolutions.ours", (NETWORKS, tier), 150)]
        for tier in setting.timed_tiers
    ]
    return [*ours, [Check("convolutions cuDNN", "convolutions.cudnn", (NETWORKS,), 180)]]


def recipes(setting: Setting) -> Groups:
    return [
        [Check(f"recipe {name}", "training.recipe", (name, str(setting.data / data), *rest), 240)]
        for name, (data, *rest) in RECIPES.items()
        if setting.data
    ]


STAGES: dict[str, Callable[[Setting], Groups]] = {
    stage.__name__: stage for stage in (correctness, sanitizer, steps, convolutions, recipes)
}
