"""The listening socket."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from app.config.settings import Settings
from app.errors import StartupError

# A client that takes none of what is sent to it for this long loses its connection.
UNREAD_SECONDS = 60


def bind(settings: Settings) -> socket.socket:
    with port_errors(settings):
        listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
        listener.bind((settings.host, settings.port))
    return listener


@contextmanager
def port_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, TypeError):
        raise StartupError("--host is not a valid name or address.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {settings.port} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}.") from None
