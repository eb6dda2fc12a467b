"""The logs in a folder."""

import os
import re
from pathlib import Path

# Scripts, settings and notes lie beside logs, and quote errors that never happened.
_NOT_LOGS = (
    ".py", ".pyc", ".sh", ".sbatch", ".ipynb", ".md", ".rst", ".html", ".json", ".yaml", ".yml",
    ".toml", ".xml", ".csv",
)  # fmt: skip


def logs_in(folder: Path) -> tuple[list[Path], list[str]]:
    """The files to read, with ``node2`` before ``node10``, and the names of those left out."""
    logs: list[Path] = []
    left_out: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=lambda e: left_out.append(e.filename)):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            # Opening a pipe or a device could wait for ever.
            if os.path.isfile(path) and path.suffix.lower() not in _NOT_LOGS:
                logs.append(path)
            else:
                left_out.append(str(path))
    return sorted(logs, key=_natural), sorted(left_out)


def _natural(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), str(path))
