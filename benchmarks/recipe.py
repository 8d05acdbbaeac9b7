"""A recipe's whole `train` command, timed, and its test accuracy, over several seeds.

    python -m benchmarks.recipe cifar10-fast [--seeds 5] [KEY=VALUE ...]

The first seed starts with an empty kernel cache. Give data.path, or its time includes a download.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path


def cudacnn(*words: object, variables: Mapping[str, str] | None = None) -> str:
    """Runs a command in a process of its own, and returns its standard output."""
    command = [sys.executable, "-m", "cudacnn", *map(str, words)]
    return subprocess.check_output(command, env={**os.environ, **(variables or {})}, text=True)


def each_seed(config: str, overrides: Sequence[str], seeds: int) -> Iterator[dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        cache = {"CUDACNN_CACHE": scratch}
        for seed in range(seeds):
            run, started = Path(scratch, f"run{seed}"), time.perf_counter()
            words = config, *overrides, f"train.seed={seed}", f"--output={run}"
            cudacnn("train", *words, variables=cache)
            seconds = time.perf_counter() - started
            scored = json.loads(cudacnn("test", run, "--vote", "--json", variables=cache))
            epochs = csv.DictReader((run / "metrics.csv").read_text().splitlines())
            yield {
                "accuracy": scored["accuracy"],
                "voted": scored["vote"]["accuracy"],
                "epochs_seconds": sum(float(row["seconds"]) for row in epochs),
                "command_seconds": seconds,
            }


def summary(results: Sequence[dict[str, float]]) -> dict[str, float]:
    """Means over the seeds. The first command's time is given apart, since its cache was empty."""
    scores = "accuracy", "voted", "epochs_seconds"
    means = {key: statistics.mean(result[key] for result in results) for key in scores}
    cold, *warm = (result["command_seconds"] for result in results)
    times = {"cold_seconds": cold} | ({"warm_seconds": statistics.mean(warm)} if warm else {})
    return {"seeds": len(results)} | means | times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    arguments, results = parser.parse_intermixed_args(), []
    for seed, result in enumerate(
        each_seed(arguments.config, arguments.overrides, arguments.seeds)
    ):
        results.append(result)
        print(json.dumps({"seed": seed} | result), flush=True)
    print(json.dumps(summary(results)))


if __name__ == "__main__":
    main()
