"""The end of the process: exit with the verdict, or become the job."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from preflight.model.errors import UsageError
from preflight.model.record import Record
from preflight.runner.signals import Signals

_INCOMPLETE = 3
_CANNOT_EXECUTE = 126


class Exit(Record):
    code: int
    start_job: bool = False


def check_job(job: tuple[str, ...]) -> None:
    if job and shutil.which(job[0]) is None:
        raise UsageError(f"the job's command, {job[0]!r}, is not a program on PATH")


def hand_over(ending: Exit, job: tuple[str, ...], signals: Signals) -> NoReturn:
    """Skips the interpreter's teardown, which would wait on threads that may be stuck."""
    if not (job and ending.start_job):
        # A job that was not started must not look like one that succeeded.
        os._exit(ending.code or (_INCOMPLETE if job else 0))
    signals.restore()
    if signals.caught:
        os._exit(_INCOMPLETE)
    try:
        os.execvpe(job[0], job, _original_environment())
    except OSError as error:
        print(
            f"preflight: the job could not be started: {job[0]}: {error.strerror}", file=sys.stderr
        )
        os._exit(_CANNOT_EXECUTE)


def _original_environment() -> dict[bytes, bytes]:
    """Python itself may have added LC_CTYPE, so this is read as the kernel recorded it."""
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        pairs = (entry.partition(b"=") for entry in entries)
        return {name: value for name, equals, value in pairs if name and equals}
    return dict(os.environb)
