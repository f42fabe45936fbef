"""The operator's service of a controller on another machine."""

import http.client
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from spar.errors import BadInput, Refused, Unavailable, first_line

Report = dict[str, Any]


def request(method: str, url: str, headers: dict[str, str], body: bytes | None, seconds: float) -> tuple[int, bytes]:
    """It follows no redirect, so what it sends goes nowhere else. Errors name the host alone: a path may be secret."""
    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(connect(parts.hostname or "", parts.port, timeout=seconds)) as connection:
            connection.request(method, parts._replace(scheme="", netloc="", fragment="").geturl() or "/", body, headers)
            response = connection.getresponse()
            return response.status, response.read()
    except (ValueError, http.client.InvalidURL):
        raise BadInput(f"The URL or the token for {parts.hostname} holds something that cannot be sent.") from None
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(f"{parts.hostname} did not answer: {first_line(error)}") from None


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

    def submit(self, source: str) -> Report:
        if source.startswith("models:/"):
            return self._call("candidates", b"", model=source)
        from spar.policy.loading import read_graph

        return self._call("candidates", read_graph(Path(source)), "octet-stream", name=Path(source).name)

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
        status, content = request("GET" if body is None else "POST", url, headers, body, seconds=300)
        try:
            reply: Report = json.loads(content)
            if status == 200:
                return reply
            detail = reply["detail"]
        except (ValueError, KeyError, TypeError):
            raise Unavailable(f"{self._url} answered {status}, and not as a spar controller does.") from None
        if status == 404:
            raise BadInput(f"{self._url} is no spar controller. `spar status` in the workspace shows its address.")
        raise (BadInput if status in (413, 422) else Refused)(detail + " Set SPAR_TOKEN." * (status == 401))
