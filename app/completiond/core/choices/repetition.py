"""vLLM's `repetition_detection`: end a choice whose last tokens are one pattern over and over."""

from typing import Self

from pydantic import Field, model_validator

from completiond.core.request.fields import Fields

MAX_PATTERN_SIZE = 1024


class RepetitionDetection(Fields):
    max_pattern_size: int = Field(0, ge=0, le=MAX_PATTERN_SIZE, description="In tokens. 0 is off.")
    min_pattern_size: int = Field(0, ge=0)
    min_count: int = Field(0, ge=0, description="How many times in a row. At least 2.")

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.max_pattern_size < self.min_pattern_size:
            raise ValueError("should have a `min_pattern_size` of at most `max_pattern_size`")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("should have a `min_count` of at least 2")
        return self


class LoopFinder:
    def __init__(self, rule: RepetitionDetection) -> None:
        self._repeats = rule.min_count - 1
        self._ids: list[int] = []
        self.runs = dict.fromkeys(range(rule.min_pattern_size or 1, rule.max_pattern_size + 1), 0)
        """For each size, how many of the last tokens equal the one that far before them."""

    def push(self, token: int) -> bool:
        ids = self._ids
        self.runs = {
            size: run + 1 if size <= len(ids) and ids[-size] == token else 0
            for size, run in self.runs.items()
        }
        ids.append(token)
        return any(run >= size * self._repeats for size, run in self.runs.items())

    def rewind(self, count: int, runs: dict[int, int]) -> None:
        """Go back to the first `count` tokens, after which it had these `runs`."""
        del self._ids[count:]
        self.runs = runs
