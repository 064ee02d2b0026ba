"""`completiond score`: the loglikelihood of a document, or of continuations."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from completiond.batch.questions.documents import first_tokens, scored_bytes
from completiond.batch.questions.question import Asked, Cells, Question
from completiond.batch.questions.templates import as_chat, fill, named_columns
from completiond.batch.sending.fleet import Fleet
from completiond.batch.sending.server import Response
from completiond.batch.tables.table import Source, as_text, tell
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError
from completiond.core.loglikelihood.rows import By, Layout
from completiond.core.loglikelihood.units import bits, perplexity


@dataclass(frozen=True)
class Flags:
    text: str | None = None
    context: str | None = None
    continuations: Sequence[str] = ()
    by: By = "row"
    bits: bool = False
    entropy: bool = False
    correct_words: bool = False
    stride: int | None = None
    first_tokens: int | None = None
    chat: bool = False
    join: str | None = None

    def __post_init__(self) -> None:
        is_pair = self.context is not None or self.continuations
        rules = {
            "--entropy is that of a word or token. Add --by word or --by token.": (
                self.entropy and self.by == "row" and not self.join
            ),
            "--correct-words needs --by word or --by row.": self.correct_words
            and self.by == "token",
            "Give either --text, or --continuation with or without --context.": (
                self.text is not None and is_pair
            ),
            "--context needs a --continuation, which is what gets scored.": (
                is_pair and not self.continuations
            ),
            "A --continuation is empty, so it has nothing to score.": "" in self.continuations,
            "--chat needs a --context, which is the user's message.": self.chat
            and not self.context,
            "--first-tokens is for the documents of --text.": self.first_tokens and is_pair,
            "--join scores each word of --text, so it takes no template, --first-tokens or --by "
            "token.": self.join and (is_pair or self.first_tokens or self.by == "token"),
        }
        if broken := [message for message, is_broken in rules.items() if is_broken]:
            raise StartupError(broken[0])


class Score(Question):
    command = verb = "score"

    def __init__(self, flags: Flags) -> None:
        self._flags, continuations = flags, flags.continuations
        by: By = "word" if flags.join else flags.by
        self._layout = Layout(by, bits=flags.bits, continuations=max(len(continuations), 1))
        self._fields = self._layout.request_fields
        if flags.entropy:
            self._fields["entropy"] = True
        if flags.correct_words:
            self._fields |= {"correct_words": True, "detail": "words"}
        if flags.stride:
            self._fields["stride"] = flags.stride
        columns = [flags.text or "text", *([flags.join] if flags.join else [])]
        if continuations:
            columns = named_columns(flags.context or "", *continuations)
        # Only those that are set, so that a new flag leaves the key of a stored folder as it is.
        super().__init__(columns, {name: value for name, value in vars(flags).items() if value})

    def check(self, source: Source, names: Collection[str]) -> None:
        """An output by word or token has each text once for each of its parts."""
        for part in ("word", "token") if self._flags.by != "row" and not self._flags.join else ():
            if {"position", part, "logprob", "offset"} <= {n.removeprefix("score_") for n in names}:
                raise StartupError(
                    f"{source.path} already has a row for each {part}, and each of them would be "
                    "split again. Score the table that it was made from, and join the two outputs "
                    "on `position`."
                )

    async def prepare(self, fleets: Sequence[Fleet]) -> None:
        await super().prepare(fleets)
        if self._flags.stride or self._flags.chat:  # These depend on the model.
            await fleets[0].call("/v1/loglikelihood", **self._body("a", [" b"]))

    def request(self, rows: Sequence[Asked], shard: str) -> dict[str, Any]:
        cells, flags = rows[0].named, self._flags
        if flags.continuations:
            continuations = [fill(each, cells) for each in flags.continuations]
            return self._body(fill(flags.context or "", cells), continuations)
        text = " ".join(as_text(row.named[self.columns[0]]) for row in rows)
        return self._body("", [text]) | (
            {"first": flags.first_tokens} if flags.first_tokens else {}
        )

    async def ask(self, url: str, body: bytes) -> Response:
        if self._flags.first_tokens:
            fields = orjson.loads(body)
            count, (text,) = fields.pop("first"), fields["continuations"]
            if len(text.encode()) >= count:  # Otherwise it cannot have more tokens than that.
                ids = await first_tokens(self._fleets[0], text, count + 1)
                fields["continuations"] = [ids[:count] if ids[count:] else text]
            body = orjson.dumps(fields)
        return await super().ask(url, body)

    def added(self, example: Any) -> dict[str, type]:
        return self._layout.columns(example and example["data"])

    def answers(self, rows: Sequence[Asked], reply: Any) -> list[list[Cells]]:
        return [self._layout.rows(reply["data"])]

    def count(self, tally: Tally, reply: Any, where: str) -> None:
        for each in reply["data"]:
            tally.add(logprob=each["logprob"], tokens=each["token_count"], bytes=scored_bytes(each))

    def report(self, tally: Tally) -> None:
        logprob, tokens, size = (tally.sums[name] for name in ("logprob", "tokens", "bytes"))
        tell(
            f"{tokens} tokens scored: perplexity {perplexity(logprob, tokens):.6g}, "
            f"{bits(logprob) / max(size, 1):.6g} bits per byte."
        )

    def _body(self, context: str, continuations: list[str]) -> dict[str, Any]:
        before = as_chat(context) if self._flags.chat else {"context": context}
        return before | {"continuations": continuations} | self._fields
