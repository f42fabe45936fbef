"""An HTTP client for a remote controller, with the same methods as `Service`."""

import json
import logging
import ssl
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import httpx

from spar.controller.terminal import Report
from spar.errors import BadInput, Refused, Unavailable, first_line

_system_certificates = cache(ssl.create_default_context)
logging.getLogger("httpx").setLevel(logging.WARNING)  # it would log each URL, and a webhook's is a secret


def request(method: str, url: str, headers: dict[str, str], body: bytes | None, seconds: float) -> httpx.Response:
    """It follows no redirect and uses no proxy, so what it sends goes nowhere else. Errors name only the host."""
    host, tls = urlsplit(url).netloc.rpartition("@")[2], _system_certificates()
    try:
        return httpx.request(method, url, headers=headers, content=body, timeout=seconds, verify=tls, trust_env=False)
    except (ValueError, httpx.InvalidURL, httpx.LocalProtocolError):
        raise BadInput(f"The URL or the token for {host} holds something that cannot be sent.") from None
    except httpx.HTTPError as error:
        raise Unavailable(f"{host} did not answer: {first_line(error)}") from None


class RemoteService:
    def __init__(self, url: str, token: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise BadInput("A controller's address begins with http:// or https://.")
        self._url = url.rstrip("/")
        self._headers = {"authorization": f"Bearer {token.strip()}"} if token else {}

    def status(self) -> Report:
        return self._call("status")

    def overview(self) -> Report:
        return self._call("overview")

    def act(self, kind: str, **fields: Any) -> Report:
        return self._call(kind, json.dumps(fields).encode())

    def submit(self, source: str, margin: str | None = None, parent: int | None = None) -> Report:
        if source.startswith("models:/"):
            return self._call("candidates", b"", model=source, margin=margin, parent=parent)
        from spar.policy.loading import read_graph

        return self._call(
            "candidates", read_graph(Path(source)), "octet-stream", name=Path(source).name, margin=margin, parent=parent
        )

    def version(self, number: int) -> Report:
        return self._call(f"versions/{number}")

    def revision(self) -> int:
        return int(self._call("audit", count=1)["revision"])

    def events(self, after: int = 0) -> Iterator[Report]:
        while events := self._call("audit", after=after)["events"]:
            yield from events
            after = events[-1]["id"]

    def deployed_at(self, time: str) -> Report:
        return self._call("audit/deployed", at=time)

    def verify(self, head: str | None) -> Report:
        return self._call("audit/verify", head=head)

    def _call(self, path: str, body: bytes | None = None, form: str = "json", **query: Any) -> Report:
        query = {name: value for name, value in query.items() if value is not None}
        url = f"{self._url}/v1/{path}?{urlencode(query)}"
        headers = self._headers | {"content-type": f"application/{form}"}
        response = request("GET" if body is None else "POST", url, headers, body, seconds=300)
        status = response.status_code
        try:
            reply: Report = response.json()
            if status == 200:
                return reply
            detail = reply["detail"]
        except (ValueError, KeyError, TypeError):
            raise Unavailable(f"{self._url} answered {status}, and not as a spar controller does.") from None
        if status == 404:
            raise BadInput(f"{self._url} is no spar controller. `spar status` in the workspace shows its address.")
        raise (BadInput if status in (413, 422) else Refused)(detail + " Set SPAR_TOKEN." * (status == 401))
