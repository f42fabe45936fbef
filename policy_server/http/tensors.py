"""The Open Inference Protocol's messages, with tensors as JSON or in its binary extension."""

import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any, Self

import numpy as np
import orjson
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from spar.arrays import Array
from spar.policy_server.http.messages import Count, HttpError, Name, Request, Value

_HEADER_LENGTH = "inference-header-content-length"
DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"{sign.upper()}INT{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPE_OF = {dtype: name for name, dtype in DATATYPES.items()}


class _Open(Request):
    """Other tools add fields and parameters of their own."""

    model_config = ConfigDict(extra="ignore")


class TensorParameters(_Open):
    binary_data_size: Count | None = None
    binary_data: bool | None = None


class Input(_Open):
    name: Name
    shape: Annotated[list[Count], Field(max_length=16)]
    datatype: Name
    parameters: TensorParameters | None = None
    data: Value | None = None


class Wanted(_Open):
    name: Name
    parameters: TensorParameters | None = None


class Parameters(_Open):
    binary_data_output: bool = False
    episode_id: Name | None = None
    """For a request of one row, with `step`, `reward`, `context` and `unit` as on /v1/act."""
    step: Count | None = None
    reward: float | None = None
    context: Name | None = None
    unit: Name | None = None
    sequence_id: int | str | None = None
    """Triton's name for `episode_id`. With `sequence_start`, the step is 0. With `sequence_end`, it is the last."""
    sequence_start: bool = False
    sequence_end: bool = False
    terminated: bool | None = None
    """With `sequence_end`: whether the last action leads to a terminal state."""


class Infer(_Open):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=64, fail_fast=True)]
    outputs: Annotated[list[Wanted], Field(max_length=64, fail_fast=True)] | None = None

    @classmethod
    def parse(cls, body: bytes, headers: dict[bytes, bytes]) -> Self:
        """Each input's `data` becomes an array of its shape and type."""
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise HttpError(415, "Send the request uncompressed.")
        length = headers.get(_HEADER_LENGTH.encode())
        if length is not None and not (len(length) < 10 and length.isdigit() and int(length) <= len(body)):
            raise HttpError(400, "Inference-Header-Content-Length must be the length of the body's JSON part.")
        start = int(length) if length else len(body)
        request = super().parse(body[:start], headers)
        for tensor in request.inputs:
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            content = None if size is None else memoryview(body)[start : (start := start + size)]
            vars(tensor)["data"] = _array(tensor, content)
        if start != len(body):
            raise HttpError(400, "The binary data is not as long as the inputs' binary_data_size adds up to.")
        return request


class Output(BaseModel):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, int] | None = None
    data: list[Any] | None = None


class Inferred(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[Output]


class Failure(BaseModel):
    error: str


def reply(head: dict[str, Any], outputs: dict[str, Array], request: Infer) -> dict[str, Any] | Response:
    binary = request.parameters is not None and request.parameters.binary_data_output
    wanted = {output.name: output.parameters and output.parameters.binary_data for output in request.outputs or ()}
    described, blobs = [], []
    for name, own_choice in (wanted or dict.fromkeys(outputs)).items():
        array = outputs[name]
        output: dict[str, Any] = {"name": name, "shape": array.shape, "datatype": DATATYPE_OF[array.dtype]}
        if binary if own_choice is None else own_choice:
            blobs.append(b"".join(map(_prefixed, array.flat)) if array.dtype == object else array.tobytes())
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = array.ravel().tolist()
        described.append(output)
    head["outputs"] = described
    if request.id is not None:
        head["id"] = request.id
    if not blobs:
        return head
    text = orjson.dumps(head)
    return Response(b"".join((text, *blobs)), 200, {_HEADER_LENGTH: str(len(text))}, "application/octet-stream")


def _prefixed(text: str) -> bytes:
    return struct.pack("<I", len(content := text.encode())) + content


def _texts(content: memoryview) -> Iterator[str]:
    at = 0
    while at < len(content):
        start, at = at + 4, at + 4 + struct.unpack_from("<I", content, at)[0]
        if at > len(content):
            raise ValueError
        yield str(content[start:at], "utf-8")


def _array(tensor: Input, content: memoryview | None) -> Array:
    if tensor.datatype not in DATATYPES:
        raise HttpError(400, f"{tensor.name}: the datatype must be one of {', '.join(DATATYPES)}.")
    try:
        # JSON numbers are checked against the graph's own type later, so that nothing is rounded unseen.
        if tensor.datatype == "BYTES":
            array = np.array(tensor.data if content is None else list(_texts(content)), object)
            if not all(isinstance(text, str) for text in array.flat):
                raise HttpError(400, f"{tensor.name}: with the datatype BYTES, its data must be text.")
        else:
            array = np.array(tensor.data) if content is None else np.frombuffer(content, DATATYPES[tensor.datatype])
        if array.dtype.kind == "U":
            raise HttpError(400, f"{tensor.name}: must hold only finite numbers, or have the datatype BYTES.")
        if (tensor.data is None and content is None) or not 0 < array.size == math.prod(tensor.shape):
            raise ValueError
        return array.reshape(tensor.shape)
    except (ValueError, struct.error):
        raise HttpError(400, f"{tensor.name}: its data must fill the shape {tensor.shape}, and not be empty.") from None
