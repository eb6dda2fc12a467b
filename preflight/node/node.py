"""This machine, as a node check sees it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from preflight.model.identity import Identity


@dataclass(frozen=True)
class Node:
    """Where facts are read from. Each subject's module has the functions that read them."""

    identity: Identity
    root: Path = Path("/")
    """Where ``sys/``, ``proc/``, ``dev/`` and ``etc/`` are, for hardware facts."""
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    """The job's environment."""

    def path(self, absolute: str) -> Path:
        """A path such as ``/sys/bus/pci`` under the root."""
        return self.root / absolute.lstrip("/")

    def read(self, absolute: str) -> str | None:
        """A small kernel file's text without its padding, or None when it can't be read."""
        try:
            return self.path(absolute).read_text(errors="replace").strip()
        except OSError:
            return None
