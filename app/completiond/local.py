"""The Python API: a model in this process, with the fields and results of the HTTP routes."""

import os
import warnings
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import orjson
from anyio.from_thread import BlockingPortal, start_blocking_portal

from completiond.core.errors import CompletionError, invalid, unavailable
from completiond.core.loglikelihood.rows import By, Layout
from completiond.dialects.openai.adapters import LoadRequest, UnloadRequest
from completiond.dialects.openai.loglikelihood import prepare as prepare_scoring
from completiond.dialects.openai.loglikelihood import render
from completiond.dialects.openai.rendering.render import ReplyFormat
from completiond.dialects.openai.rendering.replies import Completion, Loglikelihood
from completiond.pairs import paired, score_all
from completiond.service.admission.tickets import Ticket, cancelled, shutting_down
from completiond.service.jobs.completion import CompletionJob
from completiond.service.jobs.job import Job
from completiond.service.loading.start import load_service
from completiond.service.metrics import Metrics
from completiond.settings import load_settings

J = TypeVar("J", bound=Job[Any])
Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]


class Model:
    """An open model. Calls block, and those from several threads are batched together.

    `settings` are the server's, such as `engine="embedded"` or `max_model_len=2048`. Use it in a
    `with` block, or call `close`. Raises `StartupError` if the model cannot be loaded.
    """

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        self._service = load_service(load_settings({"model": model, **settings}), Metrics())
        self._exits = ExitStack()
        self._pid, self._closed = os.getpid(), False
        self._own_portal = self._exits.enter_context(start_blocking_portal())
        self._exits.callback(self._service.close)
        self._exits.callback(self._portal.call, self._service.admission.end_all, shutting_down())
        try:
            self._portal.call(self._service.start)
        except BaseException:
            self.close()
            raise

    def complete(self, prompt: Prompt, **fields: Any) -> Completion:
        """Continue one or more prompts. Raises `CompletionError` where the server would refuse."""
        if fields.get("stream"):
            raise invalid("stream", "is not for `complete`. Call `stream` instead.")
        with self._completion(prompt, fields) as job:
            return Completion.model_validate_json(self._portal.call(ReplyFormat().whole, job))

    def stream(self, prompt: Prompt, **fields: Any) -> Generator[Completion]:
        """The same as chunks. Generation starts at the first, and closing the generator ends it."""
        with self._completion(prompt, fields | {"stream": True}) as job:
            chunks = ReplyFormat().chunks(job)
            while batch := self._portal.call(_next, chunks):
                yield from map(Completion.model_validate_json, batch)

    def score(self, prompt: Prompt, **fields: Any) -> Completion:
        """The logprob of each prompt token: `echo`, `max_tokens=0`, and `logprobs=0` by default."""
        return self.complete(prompt, **{"echo": True, "max_tokens": 0, "logprobs": 0} | fields)

    def loglikelihood(
        self, context: str | Sequence[int], continuations: Prompt, **fields: Any
    ) -> Loglikelihood:
        """Score continuations of a context. With an empty one, score documents of any length.

        Leave it empty, too, to give `messages` or `contexts`.
        """
        fields |= {"context": _as_lists(context), "continuations": _as_lists(continuations)}
        with self._job(partial(prepare_scoring, self._service), fields) as job:
            return Loglikelihood.model_validate_json(self._portal.call(render, job))

    def score_pairs(
        self,
        contexts: str | Iterable[str | Sequence[int]],
        continuations: Iterable[str | Sequence[int]],
        *,
        by: By = "row",
        bits: bool = False,
        progress: bool = True,
        **fields: Any,
    ) -> list[dict[str, Any]]:
        """Score each continuation after its context, as one batch. All may share one context.

        The rows are in order, and have the columns of `completiond score`. A pair that is refused
        gets an `error`, but a wrong field raises `CompletionError`.
        """
        if "detail" in fields:
            raise invalid("detail", 'is not for `score_pairs`. Give by="word" or by="token".')
        layout, pairs = Layout(by, bits=bits), paired(contexts, continuations)
        fields = ({"detail": "words"} if fields.get("correct_words") else {}) | fields
        fields |= layout.request_fields
        # A trial finds a wrong field at once, where it would otherwise fail every pair.
        for warning in self.loglikelihood("a", " b", **fields).warnings:
            warnings.warn(warning, stacklevel=2)

        async def score(pair: dict[str, Any]) -> Any:
            service = self._service
            with (
                service.admit() as ticket,
                await prepare_scoring(service, ticket, fields | pair) as job,
            ):
                return orjson.loads(await render(job))

        places = self._service.settings.max_pending
        batch = self._portal.start_task_soon(score_all, pairs, score, layout, places, progress)
        try:
            return batch.result()
        finally:
            batch.cancel()  # After Ctrl-C, the rest must not keep the engine busy.

    def load_adapter(self, name: str, path: str | Path, *, load_inplace: bool = False) -> None:
        """Load a LoRA adapter from inside `adapter_dir`. Calls then pick it with `model=name`."""
        fields = {"lora_name": name, "lora_path": str(path), "load_inplace": load_inplace}
        self._change(LoadRequest.parse(fields))

    def unload_adapter(self, name: str) -> None:
        """Calls that are under way finish on its weights."""
        self._change(UnloadRequest.parse({"lora_name": name}))

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child must leave its parent's engine alone.
            try:
                self._exits.close()
            finally:
                self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _portal(self) -> BlockingPortal:
        if self._closed:
            raise unavailable("This model has been closed.", "shutting_down")
        if os.getpid() != self._pid:
            problem = "A model does not survive a fork. Open one in this process, or use threads."
            raise unavailable(problem, "engine_dead")
        return self._own_portal

    def _change(self, request: LoadRequest | UnloadRequest) -> None:
        async def change() -> None:
            with self._service.admit() as ticket:
                await ticket.run(request.apply(self._service))

        self._portal.call(change)

    def _completion(
        self, prompt: Prompt, fields: dict[str, Any]
    ) -> AbstractContextManager[CompletionJob]:
        return self._job(self._service.completion, {"prompt": _as_lists(prompt), **fields})

    @contextmanager
    def _job(
        self, prepare: Callable[[Ticket, dict[str, Any]], Awaitable[J]], fields: dict[str, Any]
    ) -> Iterator[J]:
        owned = ExitStack()

        async def start() -> J:
            ticket = owned.enter_context(self._service.admit())
            # After Ctrl-C nobody waits for this any more, so it must not go on to start a job.
            owned.callback(ticket.interrupt, cancelled())
            owned.enter_context(job := await prepare(ticket, fields))
            return job

        try:
            yield self._portal.call(start)
        finally:
            with suppress(RuntimeError, CompletionError):  # The model was closed first.
                self._portal.call(owned.close)


async def _next(chunks: AsyncGenerator[list[bytes]]) -> list[bytes] | None:
    return await anext(chunks, None)


def _as_lists(value: object) -> object:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_as_lists(item) for item in value]
    return value
