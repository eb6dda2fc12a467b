"""Tries the folder that a run's reports go to."""

import os
import secrets
from pathlib import Path

from preflight.model.errors import UsageError


def check_out(out: str | None) -> None:
    """Refuses a folder that was asked for and can't be written. The default one may fail later."""
    if out is None:
        return
    trial = Path(out, f".trial-{secrets.token_hex(8)}")
    try:
        os.makedirs(out, exist_ok=True)
        try:
            trial.write_bytes(b"\n")
        finally:
            trial.unlink(missing_ok=True)
    except OSError as error:
        why = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"--out: {out} can't be written: {why}") from error
