"""The results so far, as acceptance.json, as the tables of acceptance.md, and as one log."""

import hashlib
import json
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.acceptance.runner import ROOT, Figures, Result
from benchmarks.acceptance.stages import MACHINE, NETWORKS

PYTORCH_MODES = ("eager", "graph", "compiled")
LOG_CHARACTERS = 200_000  # kept of the end of each check's output
SOURCE_TYPES = (".py", ".cu", ".cuh", ".yaml")


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.rows, self.finished = folder, dict[str, Result](), False
        self.date = datetime.now(UTC).isoformat(timespec="seconds")
        self.commit, self.sources = commit(), sources_digest()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "acceptance.log").write_text("")

    @property
    def passed(self) -> bool:
        """Whether every check passed, or was skipped for want of an optional tool."""
        excused = all(row.status in ("passed", "skipped") for row in self.rows.values())
        return self.finished and excused

    def add(self, result: Result, output: str = "") -> None:
        self.rows[result.name] = result
        line = f"{result.name}: {result.status} in {result.seconds} s. {result.note}".strip()
        print(line, flush=True)
        with (self.folder / "acceptance.log").open("a", encoding="utf-8") as log:
            log.write(f"==== {line}\n{output[-LOG_CHARACTERS:]}\n")
        self.write()

    def figures(self, prefix: str) -> dict[str, Figures]:
        """The figures of the checks whose names start so, by the rest of the name."""
        rows = (row for name, row in self.rows.items() if name.startswith(prefix))
        return {row.name.removeprefix(prefix): row.figures for row in rows}

    def write(self) -> None:
        record = {
            **{
                key: getattr(self, key)
                for key in ("passed", "finished", "date", "commit", "sources")
            },
            **self.rows[MACHINE.name].figures,
            "checks": [asdict(row) for row in self.rows.values()],
        }
        for name, text in ("json", json.dumps(record, indent=1)), ("md", self.markdown()):
            draft = self.folder / "acceptance.partial"
            draft.write_text(text + "\n", "utf-8")
            draft.replace(self.folder / f"acceptance.{name}")

    def markdown(self) -> str:
        machine = self.rows[MACHINE.name].figures
        verdict = "Passed" if self.passed else "Failed" if self.finished else "Unfinished"
        heading = (
            f"**{verdict}** on {machine.get('card', 'no GPU')}, driver "
            f"{machine.get('driver', 'unknown')}, commit {self.commit or 'unknown'} "
            f"(sources {self.sources}), {self.date}."
        )
        checks = [
            [row.name, row.status, row.seconds, row.note or _listed(row.figures)]
            for row in self.rows.values()
        ]
        tables = [
            _table(["Check", "Result", "Seconds", "Details"], checks),
            self._steps(),
            self._convolutions(),
        ]
        return "\n\n".join(filter(None, [heading, *tables]))

    def _steps(self) -> str:
        """Speed is given only against all three modes, since a missing one might be the fastest."""
        rows = []
        for network in NETWORKS:
            checks = self.figures(f"step {network} ")
            every = {key: value for each in checks.values() for key, value in each.items()}
            theirs = [every.get(f"{mode}_ms") for mode in PYTORCH_MODES]
            for tier, figures in checks.items():
                if ours := figures.get("ms"):
                    speed = min(theirs) / ours if all(theirs) else None
                    rows.append([network, tier, ours, *theirs, speed])
        modes = [f"PyTorch {mode}, ms" for mode in PYTORCH_MODES]
        return _table(["Network", "Tier", "cudacnn, ms", *modes, "Speed over the fastest"], rows)

    def _convolutions(self) -> str:
        """The lowest speed first."""
        checks = self.figures("convolutions ")
        cudnn = checks.pop("cuDNN", {})
        rows = [
            [name, tier, ours, cudnn.get(name), cudnn[name] / ours if name in cudnn else None]
            for tier, figures in checks.items()
            for name, ours in figures.items()
        ]
        rows.sort(key=lambda row: row[-1] or float("inf"))
        return _table(["Convolution", "Tier", "cudacnn, µs", "cuDNN, µs", "Speed"], rows)


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return text.replace("|", "\\|").replace("<", "&lt;")


def _listed(figures: Figures) -> str:
    if len(figures) > 12:
        return f"{len(figures)} figures"
    return ", ".join(f"{key} {_cell(value)}" for key, value in figures.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if len(lines) > 2 else ""


def commit() -> str | None:
    """The checkout's commit, with "-dirty" after changes. A copied tree may have no history."""
    command = ["git", f"--git-dir={ROOT / '.git'}", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def sources_digest() -> str:
    """Tells which code ran, where there is no commit to name."""
    folders = [ROOT / name for name in ("configs", "cudacnn", "kernels", "layers")]
    files = {path.resolve() for folder in folders for path in folder.rglob("*")}
    texts = (path.read_bytes() for path in sorted(files) if path.suffix in SOURCE_TYPES)
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]
