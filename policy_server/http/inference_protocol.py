"""The Open Inference Protocol, version 2: the deployed policy as the model `policy`."""

import math
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import version as version_of
from itertools import repeat
from typing import Any

import numpy as np
from fastapi import Response
from fastapi.responses import JSONResponse

from spar.arrays import Array
from spar.policy.graph import split
from spar.policy.runner import Runner
from spar.policy.spec import Spec
from spar.policy_server.engine.deployment import Deployment, Served
from spar.policy_server.engine.rewards import Rewards
from spar.policy_server.engine.steps import MAX_STEP, Answer, NotFound, Rejection, Row
from spar.policy_server.http import tensors
from spar.policy_server.http.batching import Batcher
from spar.policy_server.http.messages import MAX_ROWS, HttpError, status_of
from spar.policy_server.http.router import Router
from spar.policy_server.http.tensors import DATATYPE_OF, Failure, Infer, Inferred, Parameters

MODEL = "policy"
_MODEL = "/v2/models/{model}"
_VERSION = _MODEL + "/versions/{version}"
_UNKNOWN: dict[int | str, dict[str, Any]] = {404: {"model": Failure}}
_NO_PARAMETERS = Parameters()


def add_endpoints(
    router: Router, deployment: Deployment, batcher: Batcher, rewards: Rewards, draining: Callable[[], bool]
) -> None:
    app = router.app

    def served(model: str, version: str | None) -> Served:
        view, number = deployment.view, _number(model, version)
        if number is not None and not view.may_serve(number):
            raise NotFound(f"Version {number} has not been deployed, or is revoked.")
        return deployment.pinned(view, number or view.incumbent.version)

    @app.exception_handler(Rejection)
    async def refuse(_: Any, rejection: Rejection) -> Response:
        return JSONResponse({"error": rejection.detail}, status_of(rejection))

    @app.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "spar", "version": version_of("spar-controller"), "extensions": ["binary_tensor_data"]}

    @app.get("/v2/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready")
    async def ready(response: Response) -> dict[str, bool]:
        response.status_code = 400 if draining() else 200  # the protocol says no with a 4xx
        return {"ready": not draining()}

    @app.get(f"{_VERSION}/ready", responses=_UNKNOWN)
    async def version_ready(response: Response, model: str, version: str | None) -> dict[str, Any]:
        served(model, version)
        return {"name": MODEL} | await ready(response)

    @app.get(_VERSION, responses=_UNKNOWN)
    async def version_metadata(model: str, version: str | None) -> dict[str, Any]:
        return _metadata(served(model, version))

    @router.post(f"{_VERSION}/infer", Inferred, Failure)
    async def infer_with_version(model: str, version: str | None, request: Infer) -> Any:
        """The version is a preference: if it may not serve, the incumbent answers."""
        view, echo = deployment.view, _number(model, version)
        runner = deployment.pinned(view, echo or view.incumbent.version).runner
        types = _output_types(runner)
        for output in request.outputs or ():
            if output.name not in types:
                raise HttpError(400, f"There is no output {output.name}. There are: {', '.join(types)}.")
        answers = await batcher.answer(_rows(runner, request, echo))
        if (options := request.parameters) and options.sequence_end and (options.episode_id or options.sequence_id):
            _, _, name, step, *_ = answers[0]
            rewards.end(name, step=step + 1, terminated=options.terminated)
        head = {"model_name": MODEL, "model_version": str(answers[0][1])}
        return tensors.reply(head, _outputs(runner, types, answers), request)

    @app.get(f"{_MODEL}/ready", responses=_UNKNOWN)
    async def model_ready(response: Response, model: str) -> dict[str, Any]:
        return await version_ready(response, model, None)

    @app.get(_MODEL, responses=_UNKNOWN)
    async def model_metadata(model: str) -> dict[str, Any]:
        return await version_metadata(model, None)

    @router.post(f"{_MODEL}/infer", Inferred, Failure)
    async def infer(model: str, request: Infer) -> Any:
        """Each row is a step, and is logged as one."""
        return await infer_with_version(model, None, request)


def _outputs(runner: Runner, types: dict[str, np.dtype[Any]], answers: list[Answer]) -> dict[str, Array]:
    actions, _, ids, _, log_probs, states = zip(*answers, strict=True)
    action = next(iter(types))
    outputs = {action: runner.actions.tensor(actions, types[action]), "episode_id": np.array(ids, object)}
    if runner.explores:
        outputs["log_prob"] = np.array(log_probs, float)
    if runner.spec.states:
        size = runner.graph.state_size
        # After a switch in mid-request these may be another graph's, and then the client starts afresh.
        rows = np.array([state if state and len(state) == size else [0] * size for state in states], np.float32)
        outputs |= zip(dict(runner.spec.states).values(), runner.graph.spread(rows).values(), strict=True)
    return outputs


def _number(model: str, version: str | None) -> int | None:
    if model != MODEL:
        raise NotFound(f"The only model is named {MODEL}.")
    if version is not None and not (version.isdecimal() and len(version) < 10 and 0 < int(version) < MAX_STEP):
        raise NotFound("A version is a number from 1.")
    return None if version is None else int(version)


@lru_cache(1)
def _output_types(runner: Runner) -> dict[str, np.dtype[Any]]:
    """The action comes first. It has the graph's own name, unless that output holds scores."""
    spec, ports = runner.spec, runner.graph.session.outputs
    name, dtype = runner.actions.served_output(spec.output, ports[spec.output].dtype, runner.explores)
    types = {name: dtype, "episode_id": np.dtype(object)}
    if runner.explores:
        types["log_prob"] = np.dtype(np.float64)
    return types | {target: runner.graph.session.inputs[source].dtype for source, target in spec.states}


def _metadata(served: Served) -> dict[str, Any]:
    def described(name: str, dtype: np.dtype[Any], shape: tuple[int | None, ...]) -> dict[str, Any]:
        return {"name": name, "datatype": DATATYPE_OF[dtype], "shape": [-1 if size is None else size for size in shape]}

    spec, ports = served.runner.spec, served.runner.graph.session.inputs
    spaces = spec.spaces
    if spaces.features:
        features = {own.name: (*[None] * own.ragged, *own.shape) for own in spaces.features}
        own = [features[key] or ports[name].shape[1:] for name, key in zip(spec.inputs, spec.taken, strict=True)]
    else:
        own = [
            rows.shape[1:] for rows in served.runner.graph.inputs_of(np.zeros((1, *spaces.observation_shape))).values()
        ]
    shapes = {name: (None, *shape) for name, shape in zip(spec.inputs, own, strict=True)}
    wanted = {name: (ports[name].dtype, shapes.get(name, ports[name].shape)) for name in ports} | _untaken(spec)
    output_shapes = {target: ports[source].shape for source, target in spec.states}
    types = _output_types(served.runner)
    output_shapes[next(iter(types))] = (None, *spaces.action_shape)
    return {
        "name": MODEL,
        "versions": [str(served.version)],
        "platform": "onnx_onnxv1",
        "inputs": [described(name, *own) for name, own in wanted.items()],
        "outputs": [described(name, dtype, output_shapes.get(name, (None,))) for name, dtype in types.items()],
    }


def _untaken(spec: Spec) -> dict[str, tuple[np.dtype[Any], tuple[int | None, ...]]]:
    """The parts of the observation that this version does not take. They are still logged, and others may take them."""
    spaces, taken = spec.spaces, spec.taken or spec.flattened or spec.spaces.names
    parts = {name: (np.dtype(float), (None, *shape)) for name, shape in spaces.parts}
    features = {
        own.name: (np.dtype(own.value_type), (None, *[None] * own.ragged, *own.shape)) for own in spaces.features
    }
    return {name: own for name, own in {**parts, **features}.items() if name not in taken}


@lru_cache(1)
def _inputs(runner: Runner) -> tuple[list[str], list[str], set[str]]:
    """The inputs that carry the observation, those of them that the graph lacks, and those that may be left out."""
    others = list(_untaken(runner.spec))
    return (
        [*runner.spec.inputs, *others],
        others,
        {own.name for own in runner.spec.spaces.features if own.fill is not None},
    )


def _rows(runner: Runner, request: Infer, echo: int | None) -> list[Row]:
    spec, ports = runner.spec, runner.graph.session.inputs
    given: dict[str, Array] = {tensor.name: vars(tensor)["data"] for tensor in request.inputs}
    mask = spec.mask or "action_mask"
    inputs, others, optional = _inputs(runner)
    if not {*inputs} - optional <= given.keys() <= {*ports, *others, mask} or len(given) < len(request.inputs):
        needed = ", ".join(name for name in inputs if name not in optional)
        raise HttpError(400, f"The model's inputs are {', '.join([*ports, *others])}, and it needs {needed}.")
    parts = [given[name] for name in inputs if name in given]
    count = len(parts[0]) if parts[0].ndim else 0
    if not 0 < count <= MAX_ROWS or {part.shape[:1] for part in (*parts, given.get(mask, parts[0]))} != {(count,)}:
        raise HttpError(400, f"Every input's first axis must be the same batch, of 1 to {MAX_ROWS:,} rows.")
    observations: Any = parts[0]
    names = [*(spec.taken or spec.flattened or spec.spaces.names), *others]
    if spec.flattened:
        joined = tuple((key, dict(spec.spaces.parts)[key]) for key in spec.flattened)
        if observations.shape[1:] != (size := sum(math.prod(shape) for _, shape in joined),):
            raise HttpError(400, f"{inputs[0]}: must have {size} numbers in each row.")
        parts[:1] = split(observations, joined)
    elif spec.taken:
        names = [key for key, name in zip(names, inputs, strict=True) if name in given]
    if len(parts) == len(names):
        observations = [dict(zip(names, row, strict=True)) for row in zip(*parts, strict=True)]
    masks = (given[mask].reshape(count, -1) != 0).tolist() if mask in given else repeat(None)
    states = _states(runner, given, count) if spec.states and given.keys() & dict(spec.states) else repeat(None)

    options = request.parameters or _NO_PARAMETERS
    name = options.episode_id or (str(options.sequence_id)[:256] if options.sequence_id else None)
    if name and count > 1:
        raise HttpError(400, "An episode id goes with one row. For batches of episodes, use /v1/act/batch.")
    step = 0 if options.sequence_start else options.step
    return [
        (observation, name, step, options.reward, echo, options.context, allowed, state, options.unit, None)
        for observation, allowed, state in zip(observations, masks, states, strict=False)
    ]


def _states(runner: Runner, given: dict[str, Array], count: int) -> Array:
    names = dict(runner.spec.states)
    try:
        with np.errstate(over="ignore"):
            return runner.graph.gather([given[name] for name in names], count)
    except (KeyError, ValueError):
        raise HttpError(400, f"Send all or none of {', '.join(names)}, in the shapes that the model gave.") from None
