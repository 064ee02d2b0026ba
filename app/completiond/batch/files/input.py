"""The input file, copied to a temporary database so that it can be sorted outside memory."""

import io
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from completiond.batch.files.paths import File, in_one_line
from completiond.core.errors import StartupError, shown

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/loglikelihood")
_ARRAY = "opens a JSON array. Convert it, as with `jq -c '.[]'`"
_NOT_A_NUMBER = re.compile(r"NaN|-?Infinity")
_TO_SCORE = ("context", "contexts", "continuations", "continuation", "completion", "target")


class Line(NamedTuple):
    number: int
    """Counted from 1, as editors do."""
    custom_id: bytes
    """As JSON."""
    url: str | None
    """None if the line is no request."""
    body: bytes
    """The request, or else why the line is none."""


def read_lines(path: File) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with path.reading() as file:  # Once, since it may be a pipe.
        encoding = json.detect_encoding(file.peek(4)[:4])
        # A byte that is not text then fails its own line, and not the file.
        lines = io.TextIOWrapper(file, encoding, "surrogateescape")
        for number, text in enumerate(lines, 1):
            if text := text.strip().removeprefix("\ufeff"):
                yield number, text


class Input:
    """Close it to delete the database."""

    def __init__(self, path: File, lines: Iterable[tuple[int, str]], model: str | None) -> None:
        """`lines` are numbered requests that come from `path`. `model` is for those with none."""
        self.path = path
        # With an empty name, SQLite makes a temporary file that it deletes itself. One thread fills
        # it, and another reads.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id, url, body, prefix)"
        )
        digest = sha256()

        def rows() -> Iterator[tuple[object, ...]]:
            for number, text in lines:
                digest.update(f"{number} {text}\n".encode(errors="surrogateescape"))
                yield _parse(number, text, model)

        with in_one_line(f"Cannot read {path}"):
            self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", rows())
            self._database.execute("CREATE INDEX by_prefix ON lines (prefix, number)")
        self.digest = digest.hexdigest()[:12]
        """Of the lines and their numbers, whatever the file's encoding and line ends."""
        self.total = len(self)

    def check(self) -> None:
        if not self._database.execute("SELECT 1 FROM lines WHERE url NOT NULL").fetchone():
            first = next(iter(self), None)
            cause = f" Line {first.number} {first.body.decode()}" if first else ""
            raise StartupError(
                f"{self.path} has no request. It needs one JSON object a line.{cause}"
            )

    def __len__(self) -> int:
        count: int = self._database.execute("SELECT count(*) FROM lines").fetchone()[0]
        return count

    def __iter__(self) -> Iterator[Line]:
        """Lines with a prefix in common come together, so that the engine computes it once."""
        query = "SELECT number, custom_id, url, body FROM lines ORDER BY prefix, number"
        return map(Line._make, self._database.execute(query))

    def remove(self, number: int) -> bool:
        """Whether the line was there."""
        return self._database.execute("DELETE FROM lines WHERE number = ?", [number]).rowcount > 0

    def close(self) -> None:
        self._database.close()


def _parse(number: int, text: str, model: str | None) -> tuple[object, ...]:
    """A `Line`'s fields, and what to sort it by."""
    custom_id: object = str(number)
    try:
        line = orjson.loads(text.encode(errors="surrogateescape"))
        if isinstance(line, list) and line and isinstance(line[0], dict):
            raise ValueError(_ARRAY)
        if not isinstance(line, dict):
            raise ValueError(f"should be a JSON object; got {shown(line)}")
        line = _without_nulls(line)
        if (given := line.pop("custom_id", None)) is not None:
            custom_id = given
        url, body = _request(line)
        if model and not body.get("model"):
            body["model"] = model
        prefix = [body.get(name) for name in ("prompt", "messages", *_TO_SCORE)]
        order = orjson.dumps([body.get("model"), body.get("cache_salt"), *prefix])
        return number, orjson.dumps(custom_id), url, orjson.dumps(body), order
    except orjson.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg} at column {error.colno}."
        # Python's parser takes NaN and half a surrogate pair, so the line can keep its id.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            custom_id = orjson.loads(orjson.dumps(json.loads(text)["custom_id"])) or custom_id
        if text == "[":
            problem = f"{_ARRAY}."
        elif word := _NOT_A_NUMBER.match(text, error.pos):
            problem = (
                f"has {word[0]} at column {error.colno}, which JSON lacks. Write null instead."
            )
    except (ValueError, orjson.JSONEncodeError) as error:
        problem = f"{error}."
    return number, orjson.dumps(custom_id), None, problem.encode(), b""


def _request(line: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """From OpenAI's batch line, or from a bare body."""
    url, body = None, line
    if "body" in line:
        url, body = line.get("url"), line["body"]
        if extra := line.keys() - {"method", "url", "body"}:
            raise ValueError(f"has {shown(min(extra))} outside `body`, where it would be ignored")
        if not isinstance(body, dict) or str(line.get("method") or "POST").upper() != "POST":
            raise ValueError("should have the `method` POST, and an object as its `body`")
        body = _without_nulls(body)
    if body.get("stream"):
        raise ValueError("has `stream`, but a file holds whole replies")
    if url is None:
        is_scoring = not body.keys().isdisjoint(("continuations", "context", "contexts"))
        url = ROUTES[2 if is_scoring and "prompt" not in body else "messages" in body]
    if (url := str(url).rstrip("/")) not in ROUTES:
        raise ValueError(f"has the `url` {shown(url)}, which is none of {', '.join(ROUTES)}")
    if url != ROUTES[2] and (name := next((n for n in _TO_SCORE if n in body), None)):
        raise ValueError(
            f"has `{name}`, but would generate. To score, send `context` and `continuations` alone"
        )
    return url, body


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A data frame gives each row every column. A null `prompt` alone starts a new document."""
    kept = {name: value for name, value in fields.items() if value is not None}
    other_kinds = not kept.keys().isdisjoint(("body", "messages", *_TO_SCORE))
    return kept if other_kinds or "prompt" not in fields else {"prompt": None} | kept
