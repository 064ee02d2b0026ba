"""Log lines, as text or JSON. Request data goes in `extra={"fields": ...}`, which is quoted."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

_encode = json.JSONEncoder().encode


def _quoted(value: object) -> object:
    return value if type(value) is int else _encode(value)


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": time, "level": record.levelname, "message": record.getMessage()}
            return json.dumps(line | fields | ({"exception": trace} if trace else {}))
        pairs = "".join([f" {name}={_quoted(value)}" for name, value in fields.items()])
        return f"{time} {record.levelname} {record.getMessage()}{pairs}\n{trace}".rstrip()


def configure_logging(*, as_json: bool) -> None:
    # The hub shows download progress only on a terminal, and a container's log is not one.
    if as_json:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    elif not sys.stderr.isatty():
        os.environ.setdefault("TQDM_POSITION", "-1")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=as_json))
    for name, level in (("completiond", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
