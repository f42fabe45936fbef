import bentoml

from benchmarks.serving.peers.session import actions


@bentoml.service(workers=1, logging={"access": {"enabled": False}})
class Policy:
    @bentoml.api  # type: ignore[untyped-decorator]
    async def act(self, observation: list[float]) -> list[float]:
        return list(actions([observation])[0].tolist())
