"""Who may reach the server and the controller."""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Collection, Mapping

from spar.errors import BadInput
from spar.ledger import State, Token
from spar.ledger.records import Role

ACTING: tuple[Role, ...] = ("client",)
OPERATING: tuple[Role, ...] = ("viewer", "operator")
"""Once a token with one of these roles has been made, the server, or the controller, asks every caller for one."""
Headers = Mapping[bytes, bytes]


def hashed(secret: bytes) -> str:
    """A token is 256 random bits, so a fast hash is enough, and timing the comparison of hashes tells nothing."""
    return hashlib.sha256(secret).hexdigest()


class Keys:
    """The tokens of one state. A revoked token still makes tokens required, so revoking the last opens nothing."""

    def __init__(self, state: State, roles: Collection[Role]) -> None:
        self.required = any(token.role in roles for token in state.tokens.values())
        self._live = {token.sha256: token for token in state.tokens.values() if not token.revoked}

    def bearer(self, headers: Headers) -> Token | None:
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        return self._live.get(hashed(secret)) if scheme.lower() == b"bearer" else None


def is_local_caller(headers: Headers) -> bool:
    """Any page in a browser on this machine can reach loopback, by its address or by a name rebound to it."""
    host = headers.get(b"host", b"")
    local = re.fullmatch(rb"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", host)
    return bool(local) and headers.get(b"origin") in (None, b"http://" + host)


def listen(host: str, port: int, state: State, roles: tuple[Role, ...]) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not Keys(state, roles).required and not ipaddress.ip_address(address[0]).is_loopback:
            raise BadInput(f"Listening on {host} needs a token: run `spar token create NAME --role {roles[-1]}`.")
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise BadInput(f"Cannot listen on {host} port {port}: {cause}. Choose another with --port.") from None
