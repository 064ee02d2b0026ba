"""A loglikelihood reply as flat rows, for a table or a data frame.

Fields are not picked by name, so one that the reply gains becomes a column.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from completiond.core.errors import invalid, shown
from completiond.core.loglikelihood.units import bits

By = Literal["row", "word", "token"]
Scores = dict[str, Any]

_BLANK: dict[By, Scores] = {
    "row": {
        "logprob": 0.0,
        "token_count": 0,
        "perplexity": 0.0,
        "bits_per_byte": 0.0,
        "is_greedy": False,
        "probability": 0.0,
    },
    "word": {"word": "", "logprob": 0.0, "offset": 0},
    "token": {"token": "", "id": 0, "logprob": 0.0, "offset": 0, "rank": 0},
}
"""The fields that every reply has, in the order of their columns, with a value of their type."""
_LEFT_OUT = ("index", "words")
_RENAMED = {"id": "token_id"}


class Layout:
    def __init__(self, by: By, *, bits: bool, continuations: int = 1) -> None:
        if by not in _BLANK:
            raise invalid("by", f'should be "row", "word" or "token"; got {shown(by)}.')
        self.by = by
        self._bits = bits
        self._count = continuations
        self._detail = None if by == "row" else f"{by}s"

    @property
    def request_fields(self) -> dict[str, Any]:
        return {"detail": self._detail} if self._detail else {}

    def columns(self, data: Sequence[Scores] | None) -> dict[str, type]:
        """The name and type of each, given the `data` of one reply, if any pair had one."""
        blank = _BLANK[self.by]
        data = data or [{self._detail: [blank]} if self._detail else blank] * self._count
        return {name: type(value) for name, value in self.rows(data)[0].items()} | {"error": str}

    def rows(self, data: Sequence[Scores]) -> list[Scores]:
        if self._detail:
            return [
                ({"continuation": number} if self._count > 1 else {})
                | {"position": position}
                | self._scores(part)
                for number, each in enumerate(data, 1)
                for position, part in enumerate(each[self._detail], 1)
            ]
        scores = [self._scores(each) for each in data]
        if self._count == 1:
            del scores[0]["probability"]
            return scores
        logprobs = [each["logprob"] for each in scores]
        side_by_side = {
            f"{name}_{number}": each[name]
            for name in scores[0]
            for number, each in enumerate(scores, 1)
        }
        return [side_by_side | {"best": logprobs.index(max(logprobs)) + 1}]

    def _scores(self, fields: Mapping[str, Any]) -> Scores:
        ordered = {**_BLANK[self.by], **fields}
        scores = {
            _RENAMED.get(name, name): ordered[name] for name in ordered if name not in _LEFT_OUT
        }
        if self._bits:
            scores["surprisal"] = bits(fields["logprob"])
            if "corrected_logprob" in fields:
                scores["corrected_surprisal"] = bits(fields["corrected_logprob"])
        return scores
