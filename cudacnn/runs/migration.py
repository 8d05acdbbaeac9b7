"""Reads checkpoints of earlier format versions as the current one, so that they mean the same."""


def upgrade_version1(metadata: dict[str, str]) -> dict[str, str]:
    """Takes and returns a checkpoint's metadata, whose values are JSON."""
    return metadata
