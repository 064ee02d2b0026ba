"""One admitted request while it runs."""

import asyncio
import logging
import time
import uuid
from bisect import insort
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from completiond.core.choice import Choice
from completiond.core.errors import CompletionError
from completiond.core.events import Delta, fold
from completiond.core.plan import Plan, Prompt
from completiond.core.seeds import candidate_seed
from completiond.core.vocabulary import Vocabulary
from completiond.engines.base import Engine, Load, common_prefix
from completiond.engines.score_cache import ScoreCache
from completiond.service.echo import Echo
from completiond.service.fairness import Pacer, Permit, Share, Shares
from completiond.service.metrics import Metrics

log = logging.getLogger(__name__)

_BATCH = 1024
"""About how many tokens a reader gets at once."""
_BACKLOG = 1024
"""While this many deltas lie unread, no further sequence starts."""


@dataclass(frozen=True)
class Backend:
    """What all jobs share."""

    engine: Engine
    scores: ScoreCache
    shares: Shares
    metrics: Metrics
    vocabulary: Vocabulary
    name: str
    fingerprint: str


@dataclass
class _Group:
    """The candidates of one prompt."""

    number: int
    prompt: Prompt
    echo: asyncio.Task[Echo] | None = None
    prefilled: bool = False
    finished: int = 0
    best: list[tuple[float, int, list[Delta]]] = field(default_factory=list)
    """For `best_of`, the best `n` of the finished candidates, in order."""


class Job:
    """It starts at once. Read it through `batches` or `choices`, and always `close` it.

    Each candidate runs in a task of its own, so a slow reader never delays the check for stops.
    """

    def __init__(self, plan: Plan, backend: Backend, on_close: Callable[["Job"], None]) -> None:
        self.plan = plan
        self.backend = backend
        self.id = uuid.uuid4().hex
        self.created = int(time.time())
        self.prompt_tokens = sum(len(prompt.ids) for prompt in plan.prompts)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.queued = len(plan.prompts) * plan.candidates
        self.error: CompletionError | None = None
        self.admitted = time.monotonic()
        self.first_output: float | None = None
        self._on_close = on_close
        self._outbox: deque[Delta] = deque()
        self._loop = asyncio.get_running_loop()
        self._readable = self._loop.create_future()  # An Event costs more, for every token.
        self._read = asyncio.Event()
        self._share = Share(backend.shares)
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._wake_reader())
        backend.metrics.prompt_tokens.inc(self.prompt_tokens)

    async def batches(self) -> AsyncGenerator[list[Delta]]:
        """Deltas in generation order within each choice, as many at a time as are ready."""
        outbox, pace = self._outbox, Pacer()
        while True:
            if self.error:
                raise self.error
            if outbox:
                batch, size = [], 0
                while outbox and size < _BATCH:
                    batch.append(outbox.popleft())
                    size += 1 + len(batch[-1].entries)
                self._read.set()
                yield batch
                if size >= _BATCH:
                    await pace()
            elif self._task.done():
                return
            else:
                self._readable = self._loop.create_future()
                await self._readable

    async def choices(self) -> AsyncGenerator[Delta]:
        """Whole choices, in the order in which they finish."""
        pieces: defaultdict[int, list[Delta]] = defaultdict(list)
        pace = Pacer()
        async for batch in self.batches():
            for delta in batch:
                pieces[delta.choice].append(delta)
                if delta.finish_reason:
                    yield fold(pieces.pop(delta.choice))
                    await pace()

    def fail(self, error: CompletionError) -> None:
        """Stop generating, and give the reader this error, unless it has had everything."""
        if self._outbox or not self._task.done():
            self.error = self.error or error
            self._task.cancel()
            self._outbox.clear()
            self._wake_reader()

    def close(self) -> None:
        self.fail(CompletionError("The request was cancelled.", status=499, code="cancelled"))
        self._on_close(self)

    async def _run(self) -> None:
        try:
            with self._share:
                async with asyncio.TaskGroup() as tasks:
                    await self._feed(tasks)
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if not isinstance(error, CompletionError):
                log.error("A request failed", exc_info=error)
                error = CompletionError("The server failed on this request.", status=500)
            self.error = self.error or error

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        pace = Pacer()
        previous: list[int] = []
        # What a prompt shares with the one before it comes from a cache, if there is one for it.
        reuses = not self.plan.scores_prompts or self.backend.scores.store.max_bytes
        for number, prompt in enumerate(self.plan.prompts):
            group = _Group(number, prompt)
            new = len(prompt.ids) - common_prefix(prompt.ids, previous)
            previous = prompt.ids if reuses else []
            for candidate in range(self.plan.candidates):
                while len(self._outbox) >= _BACKLOG:
                    self._read.clear()
                    await self._read.wait()
                load = Load(1, 0 if candidate else new)
                permit = await self._share.acquire(load)
                self.queued -= 1
                if self.plan.scores_prompts and not group.echo:
                    group.echo = tasks.create_task(self._score(group))
                tasks.create_task(self._candidate(group, candidate, permit))
                await asyncio.sleep(0)  # Let it start, so that its cost is paced too.
                await pace()

    async def _score(self, group: _Group) -> Echo:
        top_k = self.plan.request.logprobs or 0
        salt = self.plan.sampling.cache_salt
        width = max(top_k, 1 + self._scores_next_token(group.prompt))
        width = min(width, self.backend.engine.info.abilities.max_logprobs)
        scores = await self.backend.scores.score(group.prompt.ids, width, salt)
        self._prefilled(group, scores.cached)
        return Echo(group.prompt, scores.rows, top_k)

    async def _candidate(self, group: _Group, candidate: int, permit: Permit) -> None:
        plan, prompt = self.plan, group.prompt
        seed = candidate_seed(prompt.seed, candidate)
        index = group.number * plan.request.n + candidate
        choice = Choice(plan, prompt, self.backend.vocabulary, index, seed)
        ranked = plan.candidates > plan.request.n
        kept: list[Delta] = []
        emit = kept.extend if ranked else self._emit

        echo = await group.echo if group.echo else None
        emit(choice.start(echo or ()))
        try:
            if echo is not None and self._scores_next_token(prompt) and (token := echo.likeliest()):
                self.completion_tokens += 1
                emit(choice.push(token))
            elif not choice.finished:
                await self._generate(group, choice, permit, emit)
        finally:
            self.backend.metrics.completion_tokens.inc(choice.sampled)
        if ranked:
            self._rank(group, (-choice.mean_logprob, candidate, kept))
        permit.release()

    def _scores_next_token(self, prompt: Prompt) -> bool:
        """Evaluation harnesses ask for one greedy token, which scoring finds anyway."""
        return prompt.max_tokens == 1 and self.plan.sampling.picks_likeliest

    async def _generate(
        self, group: _Group, choice: Choice, permit: Permit, emit: Callable[[list[Delta]], None]
    ) -> None:
        prompt, backend = group.prompt, self.backend
        steps = backend.engine.generate(
            prompt.ids, self.plan.sampling, prompt.max_tokens, choice.seed
        )
        previous = None
        async with aclosing(steps):
            async for tokens, cached in steps:
                now = time.monotonic()
                if previous is None:
                    self._prefilled(group, cached)
                    permit.prefilled()
                elif tokens:
                    backend.metrics.between_tokens.observe((now - previous) / len(tokens))
                previous = now
                for token in tokens:
                    self.completion_tokens += 1
                    emit(choice.push(token))
                    if choice.finished:
                        return
        raise CompletionError("The engine ended a sequence early.", status=500)

    def _rank(self, group: _Group, result: tuple[float, int, list[Delta]]) -> None:
        n = self.plan.request.n
        insort(group.best, result)
        del group.best[n:]
        group.finished += 1
        if group.finished == self.plan.candidates:
            for index, (_, _, deltas) in enumerate(group.best, group.number * n):
                self._emit([delta._replace(choice=index) for delta in deltas])

    def _prefilled(self, group: _Group, cached: int) -> None:
        """A prompt counts once, by whichever of its computations came first."""
        if not group.prefilled:
            group.prefilled = True
            self.cached_tokens += cached
            self.backend.metrics.cached_tokens.inc(cached)
        if self.first_output is None:
            self.first_output = time.monotonic()
            self.backend.metrics.first_token.observe(self.first_output - self.admitted)

    def _emit(self, deltas: list[Delta]) -> None:
        if deltas:
            self._outbox.extend(deltas)
            self._wake_reader()

    def _wake_reader(self) -> None:
        if not self._readable.done():
            self._readable.set_result(None)
