import numpy as np
import pytest

from spar.certification import folder, outcomes
from spar.certification.judge import judge
from spar.claims import Claim
from spar.errors import Refused
from spar.ledger import Ledger
from spar.task import Task, Terms

CLAIM = Claim(terms=Terms(task=Task(return_range=(0, 1))), floor=0.5, delta=0.05, source="returns")


def test_stored_evidence_opens_and_verifies_after_a_column_is_added(tmp_path, monkeypatch):
    judged, ledger = judge(CLAIM, [outcomes.of_returns(np.ones(50), (0, 1))]), Ledger(tmp_path / "ledger.db")
    ledger.add_evidence(1, 0, judged.evidence)
    certificate = judged.certificate()
    wider = np.dtype([*outcomes.OUTCOME.descr, ("cluster", "<i8")])
    monkeypatch.setattr(outcomes, "OUTCOME", wider)
    evidence = outcomes.with_columns(*ledger.evidence(1))
    assert (evidence["return"].all(), evidence["cluster"].any(), len(evidence)) == (True, False, judged.episodes)
    folder.export(tmp_path / "out", certificate, evidence, None)
    assert folder.verify(tmp_path / "out").lower_bound == certificate.lower_bound


def test_a_column_that_this_spar_does_not_know_is_not_ignored(tmp_path):
    judged = judge(CLAIM, [outcomes.of_returns(np.ones(50), (0, 1))])
    certificate = judged.certificate()
    newer = certificate.replace(evidence_columns=(*certificate.evidence_columns, ("cluster", "<i8")))
    folder.export(tmp_path / "out", newer, judged.evidence, None)
    with pytest.raises(Refused, match="newer spar: cluster"):
        folder.verify(tmp_path / "out")
