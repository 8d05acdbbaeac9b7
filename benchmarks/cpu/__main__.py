"""The CPU back end's speed on all the cores, beside its peers', as the tables that the docs quote.

    python -m benchmarks.cpu [TABLE ...] [--only NETWORK ...]

Speed is the peer's time over ours. PyTorch's is that of its faster memory format. Leave
OMP_NUM_THREADS unset, and the machine idle.
"""

import argparse

from benchmarks.cpu import commands, depthwise, predicting, training

TABLES = {
    "steps": training.steps,
    "avx2": training.steps_with_avx2,
    "threads": training.threads,
    "depthwise": depthwise.table,
    "predict": predicting.table,
    "commands": commands.table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--only", nargs="+", default=[], help="the networks to time")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"there is no table called {min(unknown)}")
    for name in arguments.tables:
        for number, cells in enumerate(TABLES[name](arguments.only)):
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if number == 0:
                print("|---" * len(cells) + "|")
        print()


if __name__ == "__main__":
    main()
