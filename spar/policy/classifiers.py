"""Classifiers as skl2onnx and onnxmltools export them: a label, beside probabilities that may be in a `ZipMap`."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from spar.policy.editing import Builder, attributes_of, constants_of, source_of, texts

_TINY, _NEVER = np.float32(1e-30), np.float32(-1e30)


class Classifier(NamedTuple):
    label: str
    outputs: tuple[str, ...]
    classes: tuple[Any, ...]
    scores: str | None
    """A tensor with a number for each class."""
    probable: bool
    """Whether those are probabilities, and not margins."""


def classifier_in(model: onnx.ModelProto) -> Classifier | None:
    graph = model.graph
    if not 0 < len(names := tuple(port.name for port in graph.output)) <= 2 or not any(n.domain for n in graph.node):
        return None
    source, other = source_of(graph, names[0]), source_of(graph, names[-1])
    zipped = other if other and other.op_type == "ZipMap" and len(names) == 2 else None
    if source and source.op_type == "ArrayFeatureExtractor" and source.input[0] in (known := constants_of(graph)):
        classes = texts(known[source.input[0]].tolist())
    else:
        classes = next(filter(None, map(classes_of, filter(None, (zipped, source)))), ())
    if not classes or source is None or source.op_type == "ZipMap":
        return None
    margins = any(
        attributes_of(node).get("post_transform", b"NONE") == b"NONE" and "prob_a" not in attributes_of(node)
        for node in graph.node
        if node.op_type in ("LinearClassifier", "SVMClassifier") and node.output[0] in source.output
    )
    scores = zipped.input[0] if zipped else names[1] if len(names) == 2 else None
    if margins and (source.op_type == "SVMClassifier" or len(classes) == 2):
        scores = None  # they are for pairs of classes
    return Classifier(names[0], names, classes, scores, not margins)


def classes_of(node: onnx.NodeProto) -> tuple[Any, ...]:
    return next((texts(own) for name, own in attributes_of(node).items() if name.startswith("classlabels_")), ())


def logits_of(new: Builder, classifier: Classifier, actions: tuple[Any, ...]) -> str:
    """A logit for each action. The model's own label is the largest, also where it is not the likeliest class."""
    label, classes = new.reshape(classifier.label, -1, 1), classifier.classes
    if isinstance(classes[0], str):
        numbers: dict[str, Any] = {
            "cats_strings": classes,
            "cats_int64s": list(range(len(classes))),
            "default_int64": -1,
        }
        label = new.add("CategoryMapper", label, domain="ai.onnx.ml", **numbers)
    values = np.arange(len(classes)) if isinstance(classes[0], str) else np.array(classes, np.int64)
    chosen = new.add("Equal", new.cast(label, np.int64), values)
    scores = new.reshape(new.cast(classifier.scores or chosen, np.float32), -1, len(classes))
    scores = logarithm(new, scores) if classifier.probable and classifier.scores else scores
    top = new.row_max(scores)
    above = new.add("Add", top, new.add("Mul", new.add("Add", new.add("Abs", top), np.float32(1)), np.float32(1e-6)))
    logits = new.add("Where", chosen, above, scores)
    if actions == classes:
        return logits
    known = np.array([action in classes for action in actions])
    return new.add(
        "Where", known, new.columns(logits, [classes.index(a) if a in classes else 0 for a in actions]), _NEVER
    )


def logarithm(new: Builder, probabilities: str) -> str:
    """A probability of zero stays finite, and a negative one is a fault."""
    return new.add("Log", new.add("Add", new.cast(probabilities, np.float32), _TINY))
