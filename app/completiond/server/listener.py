"""The listening socket. It is opened first, so that a taken port does not cost a model load."""

import errno
import ipaddress
import os
import socket

from completiond.core.errors import StartupError
from completiond.settings import Settings


def listen(settings: Settings, *, has_key: bool) -> socket.socket:
    where = f"{settings.host}:{settings.port}"
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (
            has_key or settings.allow_anonymous or ipaddress.ip_address(address[0]).is_loopback
        ):
            raise StartupError(
                f"Anyone who can reach {where} could use the model. Set --api-key or "
                "COMPLETIOND_API_KEY, or pass --allow-anonymous."
            )
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise StartupError(f"{where} is in use. Choose another --port.") from None
        cause = os.strerror(number) if number > 0 else "the host is not known"
        raise StartupError(f"Cannot listen on {where}: {cause}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its buffer to empty. This ends the wait for a dead reader.
        milliseconds = int(min(1000 * (settings.client_timeout + 30), 2**31 - 1))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def local_url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
