"""Where the server listens."""

import ipaddress
import socket

from spar.errors import BadInput
from spar.settings import ServerSettings


def listen(settings: ServerSettings, port: int | None) -> socket.socket:
    host, port = settings.host, settings.port if port is None else port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise BadInput(f"Listening on {host} needs a token of 16 characters or more: set SPAR_SERVER__TOKEN.")
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise BadInput(f"Cannot listen on {host} port {port}: {cause}. Choose another with --port.") from None
