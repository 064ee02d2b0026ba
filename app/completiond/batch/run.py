"""Answer every line of the input that the output does not have yet."""

import asyncio
import re
import sqlite3
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any

import httpx
import orjson
from tqdm import tqdm

from completiond.batch.input import Input, Line, read_lines
from completiond.batch.output import Output, refuse_same_file
from completiond.batch.sender import Sender
from completiond.batch.targets import Connect, Target
from completiond.core.errors import StartupError, first_line, shown

_BYTES_IN_FLIGHT = 2**24
"""No further line is sent while those in flight are this large together."""
_MOST_WARNINGS = 100
_ALL_THE_SAME = "Restore that, finish it all the same with --any-fingerprint"


def run_file(
    source: Path,
    destination: Path,
    target: Callable[[], Target],
    concurrency: int,
    model: str | None = None,
    *,
    retry_errors: bool = False,
    any_fingerprint: bool = False,
) -> bool:
    """Whatever can be refused without the model is refused before `target` loads one.

    `model` is for the lines that name none. Returns whether any line has a reply.
    """
    refuse_same_file(source, destination)
    flags = {"retry_errors": retry_errors, "any_fingerprint": any_fingerprint}
    with closing(Input(source, read_lines(source), model)) as lines, Output(destination) as output:
        failed = answer_all(lines, output, target, concurrency, model, **flags)
        print(f"{lines.total} lines in {destination}, {failed} with an error.", file=sys.stderr)
        return failed < lines.total


def answer_all(
    lines: Input,
    output: Output,
    target: Callable[[], Target],
    concurrency: int,
    model: str | None,
    *,
    retry_errors: bool,
    any_fingerprint: bool,
) -> int:
    """Give the output a line for each of `lines`. Returns how many of them are errors."""
    run = _Run(lines, output, model, retry_errors=retry_errors, any_fingerprint=any_fingerprint)
    # Even a finished output is checked, or another model's scores could pass for this one's.
    try:
        asyncio.run(run.finish(target(), concurrency))
    except ExceptionGroup as group:
        if isinstance(error := _first(group), sqlite3.Error):
            raise StartupError(
                f"Cannot sort {lines.path} in the temporary folder: {error}."
            ) from None
        raise error from None
    return run.failed


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _gone(name: str | None) -> StartupError:
    return StartupError(
        f"The server no longer answers for {shown(name or 'its model', 400)}. Restore it, and run "
        "again to resume."
    )


class _Run:
    def __init__(
        self,
        lines: Input,
        output: Output,
        default: str | None,
        *,
        retry_errors: bool,
        any_fingerprint: bool,
    ) -> None:
        self._default = default
        self._lines = lines
        self._output = output
        self._sender = Sender()
        self._input = lines.digest[:12]
        self._model: str | None = None
        self._fingerprints: dict[str, str] = {}
        """For each model and adapter that has answered a line, by name."""
        self._adapters: set[str] = set()
        """Those that the server had at the start."""
        self._window = 0
        self.failed = 0
        self._warned: set[str] = set()
        self._has_errors_to_drop = False
        for done in output.stored():
            if done.input != self._input:
                raise self._mismatch("another input", "Delete it")
            if not any_fingerprint:
                self._model = done.model
                if done.answered_by:
                    self._fingerprints.setdefault(*done.answered_by)
            if retry_errors and not done.answered_by:
                self._has_errors_to_drop = True
            elif lines.remove(done.number) and not done.answered_by:
                self.failed += 1

    async def finish(self, target: Target, concurrency: int) -> None:
        async with target as connect, connect() as http, asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._sender.watch(http))
            await self._identify(http)
            if self._has_errors_to_drop:
                self._output.drop_errors()
            total, left = self._lines.total, len(self._lines)
            # In a log file, a bar that redraws ten times a second would be most of the file.
            interval = 0.1 if sys.stderr.isatty() else 10
            with tqdm(
                total=total, initial=total - left, unit="row", mininterval=interval, smoothing=0.05
            ) as progress:
                await self._send_all(connect, min(concurrency, left), progress)
            watching.cancel()

    async def _identify(self, http: httpx.AsyncClient) -> None:
        try:
            # A server that cannot be reached at the start is more likely mistyped than restarting.
            await http.get("/health")
            reply = await self._probe(http, self._default)
            models = (await http.get("/v1/models")).json()["data"]
            self._window = models[0]["max_model_len"]
            self._adapters = {model["id"] for model in models if model.get("parent")}
            self._check_model(reply)
            for name in list(self._fingerprints):
                if "error" not in (reply := await self._probe(http, name)):
                    await self._check_weights(http, reply)
        except httpx.HTTPError as error:
            raise StartupError(f"Cannot reach {http.base_url}: {first_line(error)}") from None
        except (ValueError, LookupError):
            raise StartupError(f"{http.base_url} does not answer as completiond.") from None

    async def _probe(self, http: httpx.AsyncClient, model: str | None) -> Any:
        body = orjson.dumps({"prompt": "a", "max_tokens": 0, "model": model})
        return (await self._sender.post(http, "/v1/completions", body))["body"]

    async def _check_weights(self, http: httpx.AsyncClient, reply: dict[str, Any]) -> None:
        """The server may have been restarted with another model, or an adapter reloaded."""
        name, fingerprint = reply["model"], reply["system_fingerprint"]
        if name not in self._fingerprints:  # It is an adapter, unless the model is another.
            await self._check_server(http, self._default)
        if self._fingerprints.setdefault(name, fingerprint) != fingerprint:
            raise self._mismatch(f"another model, adapter or window as {shown(name, 400)}")

    async def _check_server(self, http: httpx.AsyncClient, name: str | None) -> None:
        """Stop unless the server is the same, and still has the model or adapter of this name."""
        if "error" in (reply := await self._probe(http, name)):
            raise _gone(name)
        if name == self._default:
            self._check_model(reply)
        else:
            await self._check_weights(http, reply)

    def _check_model(self, reply: dict[str, Any]) -> None:
        """The window counts too, since it decides the score of a long document."""
        fingerprint = reply["system_fingerprint"]
        model = sha256(f"{fingerprint} {self._window}".encode()).hexdigest()[:12]
        if self._model not in (None, model):
            raise self._mismatch("another model, revision, engine, dtype, window or release")
        self._model = model
        self._fingerprints[reply["model"]] = fingerprint

    async def _send_all(self, connect: Connect, workers: int, progress: "tqdm[Any]") -> None:
        lines, in_flight, room = iter(self._lines), 0, asyncio.Condition()

        async def work() -> None:
            nonlocal in_flight
            # A client each, since httpx searches its whole pool of connections for every request.
            async with connect() as http:
                while True:
                    async with room:
                        while in_flight >= _BYTES_IN_FLIGHT:
                            await room.wait()
                        if (line := next(lines, None)) is None:
                            return
                        in_flight += len(line.body)
                    await self._answer(http, line)
                    progress.update()
                    async with room:
                        in_flight -= len(line.body)
                        room.notify_all()

        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(work())

    async def _answer(self, http: httpx.AsyncClient, line: Line) -> None:
        response = error = None
        if line.url is None:
            error = {"code": "invalid_line", "message": f"Line {line.number} {line.body.decode()}"}
        else:
            response = await self._sender.post(http, line.url, line.body)
            name = orjson.loads(line.body).get("model")
            known = isinstance(name, str) and (name in self._fingerprints or name in self._adapters)
            if "error" in (body := response["body"]):
                # An error does not say who gave it, and is final only if the server is the same.
                await self._check_server(http, name if known else self._default)
                error = {key: body["error"][key] for key in ("code", "message")}
            elif known and body["model"] != name:  # With the alias "*", the base has answered.
                raise _gone(name)
            else:
                await self._check_weights(http, body)
                self._warn(line, body.get("warnings") or ())
        if error:
            self.failed += 1
        self._output.append(f"{self._input}-{self._model}", line, response, error)

    def _warn(self, line: Line, warnings: Iterable[str]) -> None:
        """Those that differ only in their numbers count as one."""
        for warning in warnings:
            kind = re.sub(r"\b\d+\b", "", warning)
            if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(kind)
                tqdm.write(f"Warning, first on row {line.number}: {warning}", sys.stderr)

    def _mismatch(self, what: str, way_out: str = _ALL_THE_SAME) -> StartupError:
        return StartupError(
            f"{self._output.path} was begun with {what}. {way_out}, or choose another output file."
        )
