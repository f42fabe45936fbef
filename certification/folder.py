"""A certificate as a folder that anyone can check: the policy, the certificate and its evidence."""

import csv
import io
import math
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from spar.arrays import Array
from spar.certification.judge import judge
from spar.certification.outcomes import fingerprint, outcome_type, with_columns
from spar.claims import Certificate
from spar.data.tables import read_table
from spar.errors import BadInput, Refused
from spar.policy.exported import load_exported, save_exported
from spar.policy.spec import Policy
from spar.record import explain
from spar.system.files import write_durably

_RECOMPUTED = (
    *("verdict", "floor", "delta", "episodes", "mean", "lower_bound", "effective_sample_size", "findings"),
    *("lift", "lift_lower_bound", "margin", "per_unit"),
)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already exists. Name a new or empty folder.")


def export(folder: Path, certificate: Certificate, evidence: Array, policy: Policy | None) -> None:
    require_empty(folder)
    text, evidence = io.StringIO(), with_columns(evidence, columns=certificate.evidence_columns)
    csv.writer(text, lineterminator="\n").writerows([evidence.dtype.names or (), *evidence.tolist()])
    write_durably(folder / "evidence.csv", text.getvalue().encode())
    if policy:
        save_exported(policy, folder)
    write_durably(folder / "certificate.json", certificate.model_dump_json(indent=2).encode())


def verify(folder: Path) -> Certificate:
    """Recompute the verdict from the folder alone. Refuses unless it is the one on the certificate."""
    try:
        stated = Certificate.model_validate_json((folder / "certificate.json").read_bytes())
    except OSError:
        raise BadInput(f"{folder} has no certificate.json.") from None
    except ValidationError as error:
        raise BadInput(f"{folder} holds no valid certificate: {explain(error.errors())}") from None
    try:
        if stated.claim.digest:
            load_exported(folder, stated.claim.digest)
        evidence = _read_evidence(folder / "evidence.csv", stated)
    except BadInput as error:
        raise Refused(str(error)) from None
    if fingerprint(evidence) != stated.evidence_sha256:
        raise Refused("The evidence is not that of the certificate.")
    found = judge(stated.claim, [with_columns(evidence)]).certificate(stated.interruption, stated.verdict)
    for name in _RECOMPUTED:
        ours, theirs = (certificate.model_dump(include={name})[name] for certificate in (found, stated))
        if not _same(ours, theirs):
            raise Refused(f"The certificate gives {name} as {theirs}, and its evidence gives {ours}.")
    return found


def _read_evidence(path: Path, certificate: Certificate) -> Array:
    columns = dict(certificate.evidence_columns)
    if unknown := columns.keys() - {*(outcome_type(certificate.claim.terms.requirements, True).names or ())}:
        raise BadInput(f"The evidence has columns from a newer spar: {', '.join(sorted(unknown))}.")
    if not certificate.episodes:
        return np.zeros(0, [*columns.items()])
    table = read_table(path, list(columns))
    evidence = np.zeros(len(table), [*columns.items()])
    for name in columns:
        evidence[name] = table.numbers(name, may_be_missing=name.startswith(("metric", "control")))
    return evidence


def _same(ours: object, theirs: object) -> bool:
    """Equal, but for the last digits, which differ between machines."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-9)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _same(tuple(ours.values()), tuple(theirs.values()))
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours == theirs
