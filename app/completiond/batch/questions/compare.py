"""`completiond compare`: how far each candidate is from a reference, on the same documents.

The divergence is exact. Each model sends its whole distribution for a few positions at a time, and
the prefix cache keeps it from computing the text before them again.
"""

import asyncio
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from completiond.batch.files.input import Line
from completiond.batch.questions import comparison
from completiond.batch.questions.divergence import Floats, divergence, histogram, worst_passages
from completiond.batch.questions.documents import first_tokens, scored_bytes
from completiond.batch.questions.question import Asked, Cells, Question
from completiond.batch.sending.fleet import Fleet
from completiond.batch.sending.server import Response
from completiond.batch.sending.targets import Target
from completiond.batch.sending.turns import Turns
from completiond.batch.tables.table import as_text, tell
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError
from completiond.core.loglikelihood.boundary import Continuation, Split
from completiond.core.loglikelihood.units import bits, perplexity
from completiond.core.loglikelihood.windows import Windows
from completiond.pipeline import BYTES_IN_FLIGHT

_ROUTE = "/distributions"
_MOST_LOGPROBS = 8_000_000
"""In one reply."""
_LONG_DOCUMENTS_AT_ONCE = 3
_BYTES_PER_TOKEN = 4
_SHARED_TOKENS = 0.97
"""With this share of ids in common, two tokenizers are one. Tuning renames a few spare tokens."""


class Compare(Question):
    command = verb = "compare"

    def __init__(
        self,
        targets: Sequence[tuple[str, Target]],
        text: str | None,
        stride: int | None,
        first: int | None,
        *,
        as_json: bool,
    ) -> None:
        """`targets` has each model with its label, and the reference comes first."""
        super().__init__([text or "text"], [stride, first])
        self._labels = [label for label, _ in targets]
        self._turns = Turns([target.is_own for _, target in targets])
        self._stride, self._first, self._as_json = stride, first, as_json

    async def prepare(self, fleets: Sequence[Fleet]) -> None:
        await super().prepare(fleets)
        facts = [await fleet.get(_ROUTE) for fleet in fleets]
        self._alike = [at for at, each in enumerate(facts) if _are_alike(facts[0], each)]
        """The models that read the reference's tokens, itself included."""
        for at in sorted(set(range(len(fleets))) - set(self._alike)):
            tell(f"{self._labels[at]} has another tokenizer, so only bits per byte compare.")
        facts = [facts[at] for at in self._alike]
        self._bos, self._start = facts[0]["bos"], facts[0]["document_start"]
        self._window = min(each["window"] for each in facts)
        self._positions = min(
            max(min(each["max_logprobs"], _MOST_LOGPROBS) // len(each["vocabulary"]), 1)
            for each in facts
        )
        if (self._stride or 0) >= self._window:
            raise StartupError(f"--stride should be less than the window, {self._window}.")
        if not self._start:
            raise StartupError(f"{self._labels[0]} has no token that a document could start from.")

    def size(self, line: Line) -> int:
        """Replies fill the memory, and they grow with a text only until it needs several."""
        share = min(len(line.body) / _BYTES_PER_TOKEN / self._positions, 1)
        return int(share * BYTES_IN_FLIGHT / _LONG_DOCUMENTS_AT_ONCE) + 1

    def request(self, rows: Sequence[Asked], shard: str) -> dict[str, Any]:
        return {"continuations": [as_text(rows[0].named[self.columns[0]])], "flags": self.key}

    async def ask(self, url: str, body: bytes) -> Response:
        reference, (text,) = self._fleets[0], orjson.loads(body)["continuations"]
        whole = await first_tokens(reference, text, self._first and self._first + 1)
        ids = whole[: self._first]
        if ids[: len(self._start)] == self._start and ids[len(self._start) :]:
            ids = ids[len(self._start) :]
        if ids != whole:
            text = await self._text(ids)
        found = await self._by_position(ids) if ids and self._alike[1:] else {}
        data, warnings = [], list[str]()
        for at, fleet in enumerate(self._fleets):
            if at in found:
                data.append(found[at] | {"token_count": len(ids), "bytes": len(text.encode())})
                continue
            async with self._turns.take(at):
                reply = await fleet.call(url, continuations=[text], stride=self._stride)
            (row,), warnings = reply["data"], [*warnings, *reply.get("warnings", ())]
            data.append({name: row[name] for name in ("logprob", "token_count")})
            data[-1]["bytes"] = scored_bytes(row)
        reply = {"model": reference.identity.name, "data": data, "warnings": warnings}
        reply["system_fingerprint"] = reference.identity.fingerprint
        reply["usage"] = {"total_tokens": len(ids)}
        return {"status_code": 200, "request_id": None, "body": reply}

    def added(self, example: Any) -> dict[str, type]:
        blank = {"logprob": 0.0, "token_count": 1, "bytes": 1}
        names = self._cells([blank] * len(self._labels))
        return dict.fromkeys(names, float) | {"token_count": int, "error": str}

    def answers(self, rows: Sequence[Asked], reply: Any) -> list[list[Cells]]:
        return [[self._cells(reply["data"])]]

    def count(self, tally: Tally, reply: Any, where: str) -> None:
        comparison.count(tally, reply["data"], where)

    def report(self, tally: Tally) -> None:
        fingerprints = [fleet.identity.fingerprint for fleet in self._fleets]
        figures = comparison.figures(tally, self._labels, fingerprints)
        if self._as_json:
            print(orjson.dumps(figures, option=orjson.OPT_INDENT_2).decode())
        else:
            comparison.show(figures)

    async def _by_position(self, ids: list[int]) -> dict[int, dict[str, Any]]:
        """The figures of each model that shares the reference's tokens."""
        logprobs = dict.fromkeys(self._alike, 0.0)
        parts: dict[int, list[tuple[Floats, int]]] = {at: [] for at in self._alike[1:]}

        async def fetch(at: int, prompt: list[int], start: int) -> Floats:
            async with self._turns.take(at):
                reply = await self._fleets[at].call(_ROUTE, token_ids=prompt, start=start)
            rows = np.frombuffer(reply["content"], "<f4").reshape(len(prompt) - start, -1)
            logprobs[at] += float(rows[range(len(rows)), prompt[start:]].sum(dtype=float))
            return rows

        for piece in self._pieces(ids):
            reference = await fetch(0, *piece)
            for at, own in parts.items():
                own.append(await asyncio.to_thread(divergence, reference, await fetch(at, *piece)))
        found: dict[int, dict[str, Any]] = {at: {"logprob": logprobs[at]} for at in self._alike}
        for at, own in parts.items():
            kl = np.concatenate([each for each, _ in own])
            passages = [
                [float(kl[span].sum()), float(kl[span].mean()), await self._text(ids[span])]
                for span in worst_passages(kl)
            ]
            found[at] |= {"kl": float(kl.sum()), "same_top": sum(same for _, same in own)}
            found[at] |= {"histogram": histogram(kl), "passages": passages}
        return found

    def _pieces(self, ids: list[int]) -> Iterator[tuple[list[int], int]]:
        """Each prompt with the first position to score in it, in the windows that `score` uses."""
        split = Split(self._start, 0, "", [Continuation(ids, "", [])])
        stride = self._stride or self._window // 2
        for window in Windows(split, self._bos, self._window, stride, False, 0):
            for start in range(window.start, len(window.ids), self._positions):
                yield window.ids[: start + self._positions], start

    async def _text(self, ids: list[int]) -> str:
        return str((await self._fleets[0].call("/detokenize", tokens=ids))["prompt"])

    def _cells(self, data: Sequence[Cells]) -> Cells:
        cells: Cells = {"token_count": data[0]["token_count"]}
        for at, each in enumerate(data):
            count, is_alike = each["token_count"], not at or "kl" in each
            own = {"perplexity": perplexity(each["logprob"], count) if is_alike else None}
            own["bits_per_byte"] = bits(each["logprob"]) / max(each["bytes"], 1)
            for name in ("kl", "same_top") if at else ():
                own[name] = each[name] / count if is_alike else None
            form = "reference_{}" if not at else "{}" if len(data) == 2 else f"{{}}_{at}"
            cells |= {form.format(name): value for name, value in own.items()}
        return cells


def _are_alike(one: Any, other: Any) -> bool:
    first, second = one["vocabulary"], other["vocabulary"]
    shared = sum(map(operator.eq, first, second))
    return bool(shared >= _SHARED_TOKENS * min(len(first), len(second)))
