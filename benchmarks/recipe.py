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
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    arguments, results = parser.parse_intermixed_args(), []
    with tempfile.TemporaryDirectory() as scratch:

        def cudacnn(*words: str) -> bytes:
            command, variables = (
                [sys.executable, "-m", "cudacnn", *words],
                {"CUDACNN_CACHE": scratch},
            )
            return subprocess.check_output(command, env=os.environ | variables)

        for seed in range(arguments.seeds):
            run, started = Path(scratch, f"run{seed}"), time.perf_counter()
            cudacnn(
                "train",
                arguments.config,
                *arguments.overrides,
                f"train.seed={seed}",
                f"--output={run}",
            )
            seconds = time.perf_counter() - started
            scored = json.loads(cudacnn("test", str(run), "--vote", "--json"))
            epochs = csv.DictReader((run / "metrics.csv").read_text().splitlines())
            results.append(
                {
                    "accuracy": scored["accuracy"],
                    "voted": scored["vote"]["accuracy"],
                    "epochs_seconds": sum(float(row["seconds"]) for row in epochs),
                    "command_seconds": seconds,
                }
            )
            print(json.dumps({"seed": seed} | results[-1]), flush=True)
    means = {key: statistics.mean(result[key] for result in results) for key in results[0]}
    warm = [result["command_seconds"] for result in results[1:] or results]
    print(json.dumps(means | {"command_seconds": statistics.mean(warm)}))


if __name__ == "__main__":
    main()
