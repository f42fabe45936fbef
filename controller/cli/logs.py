"""Where a long-running command's log goes: to standard error as text or JSON, and by OTLP if that is asked for."""

import json
import logging
import os
from datetime import UTC, datetime

from spar.controller.terminal import plain
from spar.system import telemetry


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
        }
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}) | trace)


def start(role: str) -> None:
    handler, structured = logging.StreamHandler(), os.environ.get("SPAR_LOG_FORMAT") == "json"
    handler.setFormatter(_Json(role) if structured else _Text(f"%(asctime)s {role:<7} %(message)s", "%H:%M:%S"))
    telemetry.drop_missing_plugins()
    handlers = [handler, *telemetry.log_handlers(role)]
    logger = logging.getLogger("spar")
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.INFO)
