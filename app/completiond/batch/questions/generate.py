"""`completiond generate`: a completion for each row."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import orjson

from completiond.batch.questions.question import Asked, Cells, Question
from completiond.batch.questions.templates import as_chat, fill, named_columns
from completiond.batch.sending.fleet import Fleet
from completiond.batch.tables.table import tell
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError, shown
from completiond.core.planning.seeds import hashed_seed

_ON_REQUEST = ("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids")
"""A choice has these if a field asks for them, and each is then a column."""


class Generate(Question):
    command = "generate"
    verb = "complete"

    def __init__(self, prompt: str, pairs: Sequence[str], *, chat: bool) -> None:
        self._prompt, self._chat, self._fields = prompt, chat, _fields(pairs)
        self._url = "/v1/chat/completions" if chat else "/v1/completions"
        super().__init__(named_columns(prompt), [prompt, chat, sorted(self._fields.items())])
        self._seed = self._fields.pop("seed", -1)
        if type(self._seed) is not int:
            raise StartupError(f"`seed` should be a whole number; got {shown(self._seed)}.")

    async def prepare(self, fleets: Sequence[Fleet]) -> None:
        """A trial of one token finds a wrong field, which would otherwise fail every row."""
        await super().prepare(fleets)
        fields = self._fields | {"max_tokens": 1, "min_tokens": None, "max_completion_tokens": None}
        await fleets[0].call(self._url, **self._body("a") | fields)

    def request(self, rows: Sequence[Asked], shard: str) -> dict[str, Any]:
        body = self._body(fill(self._prompt, rows[0].named)) | self._fields
        if self._seed != -1:  # Otherwise the server draws one for each row.
            of_shard = hashed_seed(self._seed, crc32(shard.encode(errors="surrogateescape")))
            body["seed"] = hashed_seed(of_shard, rows[0].number)
        return {"url": self._url, "body": body}

    def added(self, example: Any) -> dict[str, type]:
        choice = example["choices"][0] if example else {}
        asked = {name: type(choice[name]) for name in _ON_REQUEST if choice.get(name) is not None}
        return {"completion": str, "finish_reason": str, "seed": int, **asked, "error": str}

    def answers(self, rows: Sequence[Asked], reply: Any) -> list[list[Cells]]:
        return [[each | {"completion": _text(each)} for each in reply["choices"]]]

    def count(self, tally: Tally, reply: Any, where: str) -> None:
        usage, reasons = reply["usage"], [each["finish_reason"] for each in reply["choices"]]
        tally.add(prompts=usage["prompt_tokens"], tokens=usage["completion_tokens"])
        tally.add(completions=len(reasons), cut=reasons.count("length"))

    def report(self, tally: Tally) -> None:
        tell(
            "{completions} completions: {tokens} tokens, after {prompts} of prompts. {cut} ended "
            "at `max_tokens` or the window.".format_map(tally.sums)
        )

    def _body(self, text: str) -> dict[str, Any]:
        return as_chat(text) if self._chat else {"prompt": text}


def _text(choice: Cells) -> Any:
    return choice["message"]["content"] if "message" in choice else choice["text"]


def _fields(pairs: Sequence[str]) -> dict[str, Any]:
    """A value is JSON if it can be read so, and otherwise text."""
    fields: dict[str, Any] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (equals and (name := name.strip())):
            raise StartupError(f"--field takes NAME=VALUE; got {shown(pair)}.")
        if name in ("prompt", "messages", "stream"):
            raise StartupError(f"--field cannot set `{name}`. Each row's request is from --prompt.")
        if name in fields:
            raise StartupError(f'--field has `{name}` twice. Write a list as JSON: ["a", "b"].')
        fields[name] = value
        try:
            fields[name] = orjson.loads(value)
        except ValueError:
            if "\\n" in value:
                tell(
                    f'`{name}` has \\n, which is sent as typed. For a line break, use JSON: "\\n".'
                )
    return fields
