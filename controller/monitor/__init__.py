"""The live monitor: joins new experience, holds the deployed version's returns to its level, and raises alarms."""

from spar.controller.monitor.monitor import Monitor

__all__ = ["Monitor"]
