"""Say once what the server ignored or refused, for front ends that never show our warnings."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)
MOST_LINES = 256


class LogOnce:
    def __init__(self, message: str, field: str) -> None:
        self._message, self._field = message, field
        self._seen: set[str] = set()

    def __call__(self, values: Iterable[str]) -> None:
        for value in values:
            if (value := value[:200]) not in self._seen and len(self._seen) < MOST_LINES:
                self._seen.add(value)
                log.warning(self._message, extra={"fields": {self._field: value}})
