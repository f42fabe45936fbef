"""The HTTP endpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from policy_server.acting import Acting
from policy_server.deployment import Deployment
from policy_server.guard import Guard
from policy_server.messages import Act, Action, End, Ended
from spar.experience import ExperienceWriter
from spar.record import explain
from spar.workspace import Workspace


def create_app(workspace: Workspace) -> FastAPI:
    settings = workspace.settings.server
    deployment = Deployment(workspace)
    experience = ExperienceWriter(workspace.experience)
    acting = Acting(deployment, experience, settings.episode_timeout)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        deployment.start()
        yield
        deployment.stop()
        experience.close()

    app = FastAPI(title="spar policy server", version="1", lifespan=lifespan, redoc_url=None)
    app.add_middleware(Guard, token=settings.token.get_secret_value() if settings.token else None)

    @app.exception_handler(RequestValidationError)
    async def bad_request(_: Request, error: RequestValidationError) -> Response:
        problems = [problem | {"loc": problem["loc"][1:] or ["body"]} for problem in error.errors()]
        if problems[0]["type"] in ("json_invalid", "model_attributes_type"):
            return _json({"detail": "The body must be a JSON object, sent as application/json."}, 422)
        return _json({"detail": explain(problems).encode(errors="replace").decode()}, 422)

    @app.post("/v1/act", response_model=Action)
    async def act(request: Act) -> Response:
        """The action for an observation."""
        return _json(acting.act(request))

    @app.post("/v1/episodes/{episode_id:path}/end", response_model=Ended)
    async def end(episode_id: str, request: End) -> Response:
        """End an episode with its last reward."""
        return _json(acting.end(episode_id, request))

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz() -> dict[str, Any]:
        """A version is loaded and warm. `problem` says why it is not the ledger's, if it is not."""
        version = deployment.view.incumbent.version
        return {"status": "ready", "version": version, "problem": deployment.problem, "steps_lost": experience.lost}

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")
