"""Checks and times cudacnn on this machine's GPU, from a checkout, with no network.

Writes acceptance.json, acceptance.md and acceptance.log as it goes, and each step's launches in
profiles/, for benchmarks.counts.fit. Exits with 0 if every check passed, or was skipped for want of
an optional tool.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.acceptance.results import Results
from benchmarks.acceptance.runner import Check, Result, run_together
from benchmarks.acceptance.stages import MACHINE, STAGES, Setting

STAGE_SECONDS, TOTAL_SECONDS = 9 * 60, 20 * 60
RESERVED_SHARE = 0.1  # of the total, for each stage that is still to come
MARGIN_SHARE = 0.02  # of each limit, left for killing checks and writing results


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.acceptance", description=__doc__)
    add = parser.add_argument
    add("stages", metavar="STAGE", nargs="*", help=f"{', '.join(STAGES)}; by default all")
    add("--out", metavar="DIR", type=Path, required=True, help="where the results go")
    add("--data", metavar="DIR", type=Path, help="holds mnist/ and cifar10/, for the recipes")
    add("--only", metavar="REGEX", type=re.compile, default="", help="of the checks' names")
    add("--config", default="quickstart", help="what the correctness stage trains")
    add("--stage-seconds", metavar="N", type=float, default=STAGE_SECONDS)
    add("--total-seconds", metavar="N", type=float, default=TOTAL_SECONDS)
    arguments = parser.parse_intermixed_args(words)
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(unknown)}: choose from {', '.join(STAGES)}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data {arguments.data} is not a folder")
    if "recipes" in arguments.stages and not arguments.data:
        parser.error("the recipes stage needs --data")
    return arguments


def run_stages(arguments: argparse.Namespace, work: Path, results: Results) -> None:
    stage_start, jobs = time.monotonic(), os.cpu_count() or 1
    end = stage_start + arguments.total_seconds * (1 - MARGIN_SHARE)
    run_together([MACHINE], work, end, 1, results.add)
    if (machine := results.rows[MACHINE.name]).status != "passed":
        return
    config = Path(arguments.config)  # checks run in another folder
    setting = Setting(
        machine.figures["tiers"],
        str(config.resolve()) if config.is_file() else arguments.config,
        arguments.data and arguments.data.resolve(),
        str(arguments.out.resolve() / "profiles"),
    )
    plans = [plan(setting) for name, plan in STAGES.items() if name in (arguments.stages or STAGES)]
    named = [check for groups in plans for group in groups for check in group]
    named = [check for check in named if arguments.only.search(check.name)]
    chosen = {name for check in named for name in (check.name, *check.needs)}
    if not chosen:
        results.add(Result("--only", "failed", note="it matches no check"))
    plans = [[[c for c in group if c.name in chosen] for group in groups] for groups in plans]
    plans = [groups for groups in plans if any(groups)]

    def is_ready(check: Check) -> bool:
        if unmet := [name for name in check.needs if results.rows[name].status != "passed"]:
            results.add(Result(check.name, "not run", note=f"it needs `{unmet[0]}` to pass"))
        return not unmet

    for index, groups in enumerate(plans):
        reserved = (len(plans) - 1 - index) * RESERVED_SHARE * arguments.total_seconds
        deadline = min(stage_start + arguments.stage_seconds * (1 - MARGIN_SHARE), end - reserved)
        for group in groups:
            run_together(list(filter(is_ready, group)), work, deadline, jobs, results.add)
        stage_start = time.monotonic()


def main(words: list[str] | None = None) -> int:
    arguments = parse(words)
    for number in signal.SIGTERM, signal.SIGHUP:  # unwind, so that no check is left running
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    results = Results(arguments.out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        run_stages(arguments, Path(work), results)
    results.finished = True
    results.write()
    print(f"\n{results.markdown()}")
    return 0 if results.passed else 1


if __name__ == "__main__":
    sys.exit(main())
