"""Files that the job's settings point to."""

import os
from pathlib import Path

from preflight.formats.text import UnreadableError, read_bytes
from preflight.node.node import Node


def locate(node: Node, path: str) -> Path | None:
    """The file where the job would open it, else under the root, whose settings may name it."""
    places = [Path(path), node.path(path)] if path.startswith("/") else [Path(path)]
    return next((place for place in places if os.path.exists(place)), None)


def read_job_file(path: Path) -> bytes:
    if path.is_fifo():
        raise UnreadableError("is a pipe, which would block whoever opens it")
    return read_bytes(path)


def list_names(folder: Path) -> list[str]:
    """The folder's entries in natural order, or none where it can't be read."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []
