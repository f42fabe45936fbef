"""Evidence about a candidate from episodes that another policy played."""

from spar.certification.off_policy.evaluator import Evaluator
from spar.certification.off_policy.log import Log

__all__ = ["Evaluator", "Log"]
