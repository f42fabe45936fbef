"""Evidence about a candidate from episodes that another policy played."""

from certification.off_policy.evaluator import Evaluator
from certification.off_policy.log import Log

__all__ = ["Evaluator", "Log"]
