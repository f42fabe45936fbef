"""The categories that a graph's encoders know, so that an unknown one is named and never guessed at."""

from typing import Any

import numpy as np
import onnx

from spar.policy.editing import RESHAPING, attributes_of, constants_of, texts

Cell = tuple[str, int]
"""A feature's name and a position in it, or no name and a position in the observation's vector."""


def categories_in(model: onnx.ModelProto, cells: dict[str, list[Cell]]) -> tuple[tuple[str, int, Any], ...]:
    """`cells` says where each input's columns come from. An encoder that takes any value is left out."""
    found: dict[Cell, tuple[Any, ...]] = {}
    constants = constants_of(model.graph) if any(node.domain for node in model.graph.node) else None
    for node in model.graph.node if constants is not None else ():
        given, own = attributes_of(node), cells.get(node.input[0]) if node.input else None
        if own is None or constants is None:
            continue
        if node.op_type in RESHAPING:
            cells[node.output[0]] = own
        elif node.op_type == "Concat" and all(name in cells for name in node.input):
            cells[node.output[0]] = [cell for name in node.input for cell in cells[name]]
        elif (node.op_type, given.get("axis")) in (("Gather", 1), ("ArrayFeatureExtractor", None)):
            if (which := constants.get(node.input[1])) is not None:
                cells[node.output[0]] = [own[at] for at in np.ravel(which).tolist()]
        elif (node.op_type == "OneHotEncoder" and not given.get("zeros", 1)) or (
            node.op_type == "LabelEncoder" and "values_int64s" in given and "default_int64" not in given
        ):
            for name in given.keys() & {"cats_strings", "cats_int64s", "keys_strings", "keys_int64s"}:
                found |= dict.fromkeys(own, texts(given[name]))
    return tuple((*cell, values) for cell, values in found.items())
