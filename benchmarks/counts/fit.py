"""Fits the constants of the time model to the profiles that `benchmarks.acceptance steps` saves.

    python -m benchmarks.counts.fit FOLDER [--card h100] [--save]

For each network, it shows the estimate of a model that was fitted to the other networks alone.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, astuple

from benchmarks.counts.cards import CARDS
from benchmarks.counts.model import FITTED, Constants, Launches, step_ms
from benchmarks.counts.profiles import Profile, load_profiles
from cudacnn.kernels.cuda.runtime.device import Card
from cudacnn.system.console import table

ITERATIONS = 15
PRIOR = 0.02  # the pull of the defaults, which holds a constant that no profile says anything of


def least_squares(residuals: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Gauss-Newton, with short steps and a Jacobian by finite differences."""
    for _ in range(ITERATIONS):
        now = residuals(x)
        jacobian = np.stack([residuals(x + h) - now for h in 1e-5 * np.eye(len(x))], 1) / 1e-5
        x = x - np.linalg.lstsq(jacobian, now, rcond=None)[0].clip(-0.5, 0.5)
    return x


def fit(profiles: Sequence[Profile], card: Card) -> Constants:
    """Minimises the relative errors of each step and of its launches, weighted by their times."""
    start = np.log(astuple(Constants()))
    steps = [(profile, Launches(profile.launches, card), _timed(profile)) for profile in profiles]

    def residuals(x: np.ndarray) -> np.ndarray:
        c, parts = Constants(*np.exp(x).tolist()), [PRIOR * (x - start)]
        for profile, launches, timed in steps:
            errors = np.log((launches.alone(c) + c.events_us) / timed)
            whole = launches.in_a_graph(c, profile.longest_chain) / (1e3 * profile.ms)
            parts += [errors * np.sqrt(timed / timed.sum()), np.log([whole])]
        return np.concatenate(parts)

    return Constants(*np.exp(least_squares(residuals, start)).round(3).tolist())


def _timed(profile: Profile) -> np.ndarray:
    return np.array([record.us for record in profile.launches])


def launch_error(profile: Profile, card: Card, c: Constants) -> float:
    """The launches' absolute errors as a share of their time, so that no two cancel."""
    estimates, timed = Launches(profile.launches, card).alone(c) + c.events_us, _timed(profile)
    return abs(estimates - timed).sum() / timed.sum()


def held_out(profiles: Sequence[Profile], card: Card) -> list[list[str]]:
    rows = []
    for network in dict.fromkeys(profile.network for profile in profiles):
        constants = fit([profile for profile in profiles if profile.network != network], card)
        for profile in (profile for profile in profiles if profile.network == network):
            ms, launches = step_ms(profile, card, constants), launch_error(profile, card, constants)
            errors = f"{ms / profile.ms - 1:+.1%}", f"{launches:.0%}"
            rows.append([network, profile.tier, f"{profile.ms:.4g}", f"{ms:.4g}", *errors])
    return rows


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.counts.fit",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--card", choices=CARDS, default="h100", help="that they were timed on")
    parser.add_argument("--save", action="store_true", help=f"write {FITTED.name}")
    arguments = parser.parse_args(words)
    card, profiles = CARDS[arguments.card], load_profiles(arguments.folder)
    if not profiles:
        parser.error(f"{arguments.folder} has no profiles, which are named NETWORK-TIER.json.gz")
    header = ["left out", "tier", "measured, ms", "estimate, ms", "error", "launches' error"]
    print(table(header, held_out(profiles, card), 2))
    text = json.dumps({"card": arguments.card, "constants": asdict(fit(profiles, card))}, indent=1)
    print(text)
    if arguments.save:
        FITTED.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
