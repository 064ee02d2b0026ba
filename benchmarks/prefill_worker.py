"""The paced worker, with a GPU's pace for prompts too."""

import time
from os import environ
from typing import Any

from benchmarks.paced_worker import PacedWorker


class PrefillWorker(PacedWorker):
    def sample_tokens(self, grammar_output: Any) -> Any:
        seconds = sum(self._scheduled.values()) / float(environ["PREFILL_TOKENS_PER_SECOND"])
        due = self._last_step + seconds
        output = super().sample_tokens(grammar_output)
        time.sleep(max(due - time.monotonic(), 0))
        self._last_step = time.monotonic()
        return output
