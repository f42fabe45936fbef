"""Live experience: a record for each request, written before the reply and read back as episodes."""

from spar.experience.reader import ExperienceReader
from spar.experience.writer import ExperienceWriter

__all__ = ["ExperienceReader", "ExperienceWriter"]
