"""Finds out, with a plain socket, what is behind an endpoint."""

import errno
import socket

from preflight.model.meeting import Barred, Obstacle

_CONNECT_S = 2.5
_REPLY_S = 1.5


def knock(address: str, port: int) -> socket.socket | Barred:
    try:
        return socket.create_connection((address, port), _CONNECT_S)
    except TimeoutError:
        return Barred(Obstacle.DROPPED, f"{address} did not answer in {_CONNECT_S} s")
    except OSError as error:
        obstacle = Obstacle.REFUSED if error.errno == errno.ECONNREFUSED else Obstacle.NO_ROUTE
        return Barred(obstacle, f"{address}: {error.strerror}")


def identify_listener(connection: socket.socket) -> Barred | None:
    """What answers, or None when it hangs up on us, as a TCPStore does."""
    connection.settimeout(_REPLY_S)
    try:
        connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
        reply = connection.recv(200)
    except TimeoutError:
        return Barred(Obstacle.SILENT)
    except OSError:
        return None
    if not reply:
        return None
    first_line = ascii(reply.splitlines()[0][:80].decode("latin-1"))
    obstacle = Obstacle.HTTP if reply.startswith(b"HTTP/") else Obstacle.OTHER_SERVICE
    return Barred(obstacle, f"it answered {first_line}")
