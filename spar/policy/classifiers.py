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
    """A tensor that may have a probability or a margin for each class."""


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
    return Classifier(names[0], names, classes, zipped.input[0] if zipped else names[1] if len(names) == 2 else None)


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
    scores = scores_of(new, classifier) if classifier.scores else new.cast(chosen, np.float32)
    top = new.row_max(scores)
    above = new.add("Add", top, new.add("Mul", new.add("Add", new.add("Abs", top), np.float32(1)), np.float32(1e-6)))
    logits = new.add("Where", chosen, above, scores)
    if actions == classes:
        return logits
    known = np.array([action in classes for action in actions])
    return new.add(
        "Where", known, new.columns(logits, [classes.index(a) if a in classes else 0 for a in actions]), _NEVER
    )


def scores_of(new: Builder, classifier: Classifier) -> str:
    """Converters call margins probabilities too. So the logarithm is taken only of a row that is a distribution."""
    count = len(classifier.classes)
    given = new.reshape(new.cast(classifier.scores or "", np.float32), 0, count)
    given = new.add("Where", new.add("IsNaN", given), np.float32(0), given)
    sizes, ones = new.add("Abs", given), np.ones((count, 1), np.float32)
    misses = (new.add("Abs", new.add("Sub", new.add("MatMul", own, ones), np.float32(1))) for own in (given, sizes))
    return new.add("Where", new.add("Less", new.add("Add", *misses), np.float32(1e-2)), logarithm(new, sizes), given)


def logarithm(new: Builder, probabilities: str) -> str:
    """A probability of zero stays finite, and a negative one is a fault."""
    return new.add("Log", new.add("Add", new.cast(probabilities, np.float32), _TINY))
