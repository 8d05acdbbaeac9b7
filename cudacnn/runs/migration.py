"""Reads checkpoints of earlier format versions as the current one, so that they mean the same."""

import json
import re


def upgrade_version1(metadata: dict[str, str]) -> dict[str, str]:
    """Takes and returns a checkpoint's metadata, whose values are JSON."""
    config = _with_combined_views(_with_plain_layout(json.loads(metadata["config"])))
    return metadata | {"config": json.dumps(config)}


def _with_combined_views(config: str) -> str:
    """Version 1's default views. It wrote `vote` on one line exactly when it listed no views."""
    return re.sub(r"(?m)^vote: \{", "vote: {views: combinations, ", config)


def _with_plain_layout(config: str) -> str:
    """Version 1 looked through no wrapper folders, and used no column without its exact heading."""
    config = re.sub(r"\Adata: \{", "data: {layout: plain, ", config)
    return re.sub(r"\Adata:\n", "data:\n  layout: plain\n", config)
