"""Says in a few lines how a data set was understood, and what was skipped."""

from collections import defaultdict
from collections.abc import Sequence

from cudacnn.data.samples import SPLITS, Samples, Skipped, abridged, escape_non_utf8

SKIPPED_FILE = "skipped.csv"
MAX_SKIPPED_LINES = 5
MAX_REASONS = 3


def summarise(samples: Samples, classes: Sequence[str]) -> tuple[str, ...]:
    """Says where the classes and splits came from. A split without an origin was held out by us."""
    splits = [
        f"{name} from {samples.origins[split]}"
        if split in samples.origins
        else f"{name} held out from train"
        for split, name in enumerate(SPLITS)
        if split in samples.splits
    ]
    lines = f"classes: {abridged(classes)}", *samples.notes, f"splits: {'; '.join(splits)}"
    return tuple(map(escape_non_utf8, lines))


def reading_findings(samples: Samples) -> list[str]:
    return list(map(escape_non_utf8, _skipped_lines(samples.skipped) + samples.findings))


def _skipped_lines(skipped: Sequence[Skipped]) -> list[str]:
    """A line for each of a few files, or one line for many."""
    if len(skipped) <= MAX_SKIPPED_LINES:
        return [f"Skipped {file}: {why}" for file, why in skipped]
    by_reason = defaultdict(list)
    for file, why in skipped:
        by_reason[why].append(file)
    commonest = sorted(by_reason.items(), key=lambda item: -len(item[1]))[:MAX_REASONS]
    if len(by_reason) == 1:
        return [f"Skipped {len(skipped):,} files, such as {skipped[0][0]}: {skipped[0][1]}"]
    parts = [f"{len(files):,} like {files[0]} ({why})" for why, files in commonest]
    if others := len(skipped) - sum(len(files) for _, files in commonest):
        parts.append(f"{others:,} for other reasons")
    return [f"Skipped {len(skipped):,} files: {'; '.join(parts)}"]
