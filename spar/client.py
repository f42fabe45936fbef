"""A client for the policy server. It imports no machine-learning library."""

from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import httpx
import orjson

from spar.errors import BadInput, SparError


@dataclass(frozen=True)
class Reply:
    action: Any
    version: int
    episode_id: str
    step: int
    log_prob: float | None


class Client:
    def __init__(self, url: str = "http://127.0.0.1:8000", *, token: str | None = None, timeout: float = 10) -> None:
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {token}"} if token else {})
        self._url = url.rstrip("/")
        self._http = httpx.Client(headers=headers, timeout=timeout, trust_env=False)

    def start(self, observation: Any, *, episode_id: str | None = None, context: str | None = None) -> Reply:
        """The first action of an episode."""
        return Reply(**self._post("/v1/act", observation=observation, episode_id=episode_id, step=0, context=context))

    def step(self, last: Reply, observation: Any, reward: float) -> Reply:
        """The next action, given what the last one led to."""
        pin = {"episode_id": last.episode_id, "step": last.step + 1, "version": last.version}
        return Reply(**self._post("/v1/act", observation=observation, reward=reward, **pin))

    def end(self, last: Reply, observation: Any, reward: float, *, terminated: bool) -> None:
        """End the episode. `terminated` is false if it only ran out of time."""
        name = quote(last.episode_id, safe="").replace(".", "%2E")
        ending = {"step": last.step + 1, "terminated": terminated}
        self._post(f"/v1/episodes/{name}/end", observation=observation, reward=reward, **ending)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, path: str, **body: Any) -> Any:
        content = orjson.dumps(body, default=lambda array: array.tolist())
        try:
            response = self._http.post(self._url + path, content=content)
        except httpx.TransportError as error:
            raise SparError(f"The policy server at {self._url} did not answer: {error}") from error
        if response.is_error:
            kind = BadInput if response.is_client_error else SparError
            raise kind(f"The policy server answered {response.status_code}: {response.text}")
        return orjson.loads(response.content)
