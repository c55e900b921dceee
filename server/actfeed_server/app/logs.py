"""One line for each event, on standard error. A record's `extra` becomes its fields."""

import json
import logging
import sys
from collections import Counter
from datetime import UTC, datetime

_LINES_A_MINUTE = 1200
_MAX_VALUE = 4000
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Lines(logging.Formatter):
    """Values are JSON in both formats, so no name can break a line or steer a terminal."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage()[:_MAX_VALUE],
        }
        fields = {
            key: value if isinstance(value, int | float | None) else str(value)[:_MAX_VALUE]
            for key, value in vars(record).items()
            if key not in _BUILT_IN
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | fields)
        words = [json.dumps(value)[1:-1] for value in head.values()]
        return " ".join([*words, *(f"{key}={json.dumps(value)}" for key, value in fields.items())])


class _Ration(logging.Filter):
    """Clients cause most lines, and must not fill the disk. Metrics still count every call."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0
        self._counts = Counter[tuple[str, int]]()

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := int(record.created // 60)) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[place := (record.pathname, record.lineno)] += 1
        if self._counts[place] == _LINES_A_MINUTE:
            record.note = "further such lines are dropped until the next minute"
        return self._counts[place] <= _LINES_A_MINUTE


def log_to_stderr(log_format: str) -> logging.Handler:
    """Returns the root logger's new handler."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines(as_json=log_format == "json"))
    handler.addFilter(_Ration())
    logging.getLogger().addHandler(handler)
    logging.getLogger("actfeed_server").setLevel(logging.INFO)
    return handler
