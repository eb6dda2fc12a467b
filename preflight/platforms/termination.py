"""The message that ``kubectl describe pod`` shows for a container that has ended."""

import contextlib
import os

TERMINATION_LOG = "/dev/termination-log"


def write_termination_log(text: str) -> None:
    """Writes only where the kubelet has mounted the file; it is never created."""
    with contextlib.suppress(OSError):
        descriptor = os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        with open(descriptor, "w", encoding="utf-8", errors="replace") as log:
            log.write(text)
