"""Parses hub names, in which whatever follows `org/name` is a subfolder of the repository."""

import re

from raymerge.models.checkpoints.checkpoint import Checkpoint

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.=+-]*)*")


def split_hub_name(name: str) -> tuple[str, str]:
    """Return the repository and the subfolder, which may be empty."""
    parts = name.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def commit_of(checkpoint: Checkpoint) -> str | None:
    """Return a hub checkpoint's commit, read from the name of its folder in the hub's cache."""
    if not checkpoint.hub_name:
        return None
    return checkpoint.folder.parts[-max(checkpoint.hub_name.count("/"), 1)]
