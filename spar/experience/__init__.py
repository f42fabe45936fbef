"""The experience log: a record for each request, written before the reply."""

from spar.experience.writer import ExperienceWriter

__all__ = ["ExperienceWriter"]
