"""Typed messages between the processes of one node.

The sockets are abstract, so they need no writable disk. Any process in the network namespace can
see their names, so a caller must also be the same user and know the secret.
"""

import hmac
import os
import secrets
import select
import socket
import struct
import threading
import time
from typing import Any

import msgspec

from preflight.model.record import Record

_LENGTH = struct.Struct("!I")
_CREDENTIALS = struct.Struct("3i")
_GREETING_S = 5.0


class Address(Record):
    name: str
    secret: str


class Channel:
    """One connection. Any thread may send; one at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = msgspec.json.encode(message, enc_hook=_plain)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self, kind: Any, timeout_s: float | None = None) -> Any:
        """Raises TimeoutError, or another OSError when the other end has gone."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, deadline))
        try:
            return msgspec.json.decode(self._read(length, deadline), type=kind)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"a damaged message came: {error}") from error

    def close(self) -> None:
        """Also frees a thread that is receiving."""
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        finally:
            self.socket.close()

    def _read(self, count: int, deadline: float | None) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if deadline is not None:
                readable = select.poll()
                if self.socket.fileno() < 0:
                    raise ConnectionError("the channel was closed")
                readable.register(self.socket, select.POLLIN)
                if not readable.poll(min(max(deadline - time.monotonic(), 0) * 1000, 2**31 - 1)):
                    raise TimeoutError
            piece = self.socket.recv(min(count - len(data), 1 << 20))
            if not piece:
                raise ConnectionError("the other process has gone")
            data += piece
        return data


def listen() -> tuple[socket.socket, Address]:
    address = Address(f"preflight-{secrets.token_hex(8)}", secrets.token_hex(16))
    return listen_at(address), address


def listen_at(address: Address) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{address.name}")
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def connect(address: Address) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{address.name}")
        if not same_user(connection):
            raise ConnectionError("another user's process holds the socket")
        connection.sendall(address.secret.encode())
    except OSError:
        connection.close()
        raise
    return Channel(connection)


def admit(connection: socket.socket, address: Address) -> Channel:
    """The channel of a caller that passes the test; raises OSError for any other."""
    connection.settimeout(_GREETING_S)
    secret = address.secret.encode()
    if not (same_user(connection) and hmac.compare_digest(connection.recv(len(secret)), secret)):
        raise ConnectionError("a stranger called")
    return Channel(connection)


def same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def _plain(value: object) -> object:
    """Lets a site's check pass a number of numpy or torch as a measurement."""
    if hasattr(value, "__float__"):
        return float(value)
    return str(value)
