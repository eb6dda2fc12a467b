"""This machine's kernel log."""

import ctypes
import os
import time
from collections.abc import Iterator
from pathlib import Path

from preflight.formats.kernel_log import LoggedXid, read_xids
from preflight.node.node import Node

_READ_BYTES = 64 * 1024
_SYSLOG_READ_ALL, _SYSLOG_SIZE = 3, 10


def read_logged_xids(node: Node) -> tuple[LoggedXid, ...]:
    """Raises OSError where the log may not be read, as in most containers."""
    path = node.path("/dev/kmsg")
    try:
        return read_xids(_read_lines(path), _uptime_s(node, live=path.is_char_device()))
    except OSError:
        # A container without the device may still be allowed the older system call.
        if node.root != Path("/") or not (lines := _ask_syslog()):
            raise
        return read_xids(lines, _uptime_s(node, live=True))


def _read_lines(path: Path) -> Iterator[str]:
    """The device gives one record for each read, and would wait for more at the end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    rest, empty = b"", True
    try:
        while True:
            try:
                piece = os.read(descriptor, _READ_BYTES)
            except BrokenPipeError:
                continue  # The ring overwrote the next record, and goes on from its oldest.
            except BlockingIOError:
                break
            if not piece:
                break
            empty = False
            # A log that was saved under --sysroot may be UTF-16, or pasted from a page.
            plain = piece.replace(b"\0", b"").replace(b"\r", b"\n").replace(b"\xa0", b" ")
            *lines, rest = (rest[-_READ_BYTES:] + plain).split(b"\n")
            yield from (line.decode("ascii", "ignore") for line in lines)
    finally:
        os.close(descriptor)
    if empty and not path.is_file():
        raise OSError(0, "it is a stand-in that holds no log")
    yield rest.decode("ascii", "ignore")


def _ask_syslog() -> list[str]:
    klogctl = ctypes.CDLL(None).klogctl
    # The text, with its prefixes, is longer than the ring that holds it.
    buffer = ctypes.create_string_buffer(2 * max(klogctl(_SYSLOG_SIZE, None, 0), 1))
    length = klogctl(_SYSLOG_READ_ALL, buffer, len(buffer))
    return buffer.raw[: max(length, 0)].decode(errors="replace").splitlines()


def _uptime_s(node: Node, *, live: bool) -> float | None:
    if live:
        # Not /proc/uptime, which lxcfs replaces with the container's own.
        return time.monotonic()
    try:
        return float((node.read("/proc/uptime") or "").partition(" ")[0])
    except ValueError:
        return None
