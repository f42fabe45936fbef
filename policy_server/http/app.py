"""The HTTP endpoints."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from typing import Any

from fastapi import FastAPI, Response

from spar.experience import ExperienceWriter
from spar.policy_server import shared_memory
from spar.policy_server.engine.acting import Acting
from spar.policy_server.engine.counters import LOST
from spar.policy_server.engine.episode_table import EpisodeTable
from spar.policy_server.engine.rewards import Rewards
from spar.policy_server.engine.steps import Rejection, Step, steps_of
from spar.policy_server.follower import Follower
from spar.policy_server.http import inference_protocol, metrics
from spar.policy_server.http.batching import Batcher
from spar.policy_server.http.messages import (
    Act,
    ActBatch,
    Action,
    Actions,
    End,
    Ended,
    Reward,
    RewardBatch,
    Rewarded,
    RewardsTaken,
)
from spar.policy_server.http.router import Router
from spar.policy_server.http.tracing import Tracing
from spar.system import telemetry
from spar.workspace import Workspace

_ACTIONS = tuple(Actions.model_fields)


def create_app(
    workspace: Workspace, memory: shared_memory.SharedFile | None = None, draining: Callable[[], bool] = lambda: False
) -> Router:
    """`memory` is what this worker shares with others."""
    settings, deployment = workspace.settings.server, Follower(workspace)
    common = shared_memory.Shared(memory)
    experience = ExperienceWriter(workspace.outbox, deployment.view.incumbent.runner.spec.spaces.features)
    counted = metrics.Metrics(common.own_counts, common.all_counts)
    episodes = EpisodeTable(common.table, settings.episode_timeout)
    batcher = Batcher(Acting(deployment, episodes, experience, counted.counts), deployment)
    rewards = Rewards(deployment, episodes, experience, counted.counts, settings.reward_window)
    tracing = None
    with telemetry.optional("Tracing"):
        tracing = Tracing(exporters) if (exporters := telemetry.exporters("traces")) else None

    def families() -> Iterator[Any]:
        return counted.families(deployment.view.incumbent.version, not deployment.problem)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # The counts are those of all workers, so one of them exports.
        exporting = telemetry.exporting_metrics("serve", families) if common.row == 0 else nullcontext()
        with closing(experience), deployment.following(), exporting:
            yield
        if tracing:
            tracing.close()

    app = FastAPI(title="spar policy server", version="1", lifespan=lifespan, redoc_url=None, redirect_slashes=False)
    router = Router(app, deployment, counted, tracing)

    @router.post("/v1/act", Action)
    async def act(request: Act) -> dict[str, Any]:
        """The action for an observation."""
        asked = tuple(vars(request).values())  # the fields of a `Step`, in their order
        ((action, version, name, step, log_prob, state),) = await batcher.answer([asked])
        reply = {"action": action, "version": version, "episode_id": name, "step": step, "log_prob": log_prob}
        return reply if state is None else reply | {"state": state}

    @router.post("/v1/act/batch", Actions)
    async def act_batch(request: ActBatch) -> dict[str, Any]:
        """The actions for many observations."""
        rows = steps_of(**dict(zip(Step._fields, vars(request).values(), strict=True)))
        with _naming_the_row():
            return dict(zip(_ACTIONS, zip(*await batcher.answer(rows), strict=True), strict=True))

    @router.post("/v1/episodes/{episode_id:path}/end", Ended)
    async def end(episode_id: str, request: End) -> dict[str, Any]:
        """End an episode with its last reward."""
        return {"episode_id": episode_id, "steps": rewards.end(episode_id, **vars(request))}

    @router.post("/v1/rewards", Rewarded)
    async def reward(request: Reward) -> dict[str, Any]:
        """A reward that arrives late."""
        metrics = [request.metrics] if request.metrics else None
        positions = None if request.position is None else [request.position]
        too_late = rewards.late(
            [request.episode_id], [request.value], [request.step], [request.event_id], metrics, positions, True
        )
        return {"status": "too_late" if too_late else "accepted"}

    @router.post("/v1/rewards/batch", RewardsTaken)
    async def reward_batch(request: RewardBatch) -> dict[str, Any]:
        """Many rewards that arrive late."""
        with _naming_the_row():
            too_late = rewards.late(**vars(request))
        return {"accepted": len(request.values) - len(too_late), "too_late": too_late}

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/readyz", responses={503: {"description": "It is stopping."}})
    async def readyz(response: Response) -> dict[str, Any]:
        """A version is loaded and warm. `problem` says why it is not the ledger's, or why nothing is logged."""
        response.status_code = 503 if draining() else 200
        return {
            "status": "draining" if draining() else "ready",
            "version": deployment.view.incumbent.version,
            "problem": deployment.problem or experience.problem,
            "records_lost": int(counted.total(LOST)),
        }

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """For Prometheus, summed over the workers."""
        return Response(telemetry.prometheus_text(families), media_type="text/plain; version=0.0.4")

    inference_protocol.add_endpoints(router, deployment, batcher, rewards, draining)
    return router


@contextmanager
def _naming_the_row() -> Iterator[None]:
    try:
        yield
    except Rejection as rejection:
        if rejection.row is not None:
            rejection.detail = f"Row {rejection.row}: {rejection.detail}"
        raise
