"""A job of choices: each prompt's echo and candidates, as deltas."""

import asyncio
import time
from bisect import insort
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.attempts import Attempt, Attempts
from completiond.core.choices.choice import Choice
from completiond.core.choices.events import Delta, Token, fold
from completiond.core.errors import CompletionError, invalid
from completiond.core.healing.passes import Tree
from completiond.core.planning.plan import Plan, Prompt
from completiond.core.planning.seeds import candidate_seed
from completiond.core.request.options import NamedIds
from completiond.core.tokens.tokenizer import common_prefix
from completiond.engines.base import Delivery, GenerateRequest, Load, ScoreRequest, not_numbers
from completiond.service.admission.fairness import Pacer, Permit
from completiond.service.admission.tickets import Ticket
from completiond.service.jobs.echo import Echo
from completiond.service.jobs.healing import Weighed, Weigher
from completiond.service.jobs.job import Job
from completiond.service.jobs.masks import Masks
from completiond.service.log_once import LogOnce
from completiond.service.model import ServedModel

_BATCH = 1024
"""About how many tokens a reader gets at once."""
_UNCOUNTED = 32
"""How many deltas of unfinished choices may wait to be counted against the limits on replies."""
_UNOBSERVED = 32
"""How many times between tokens may wait to be added to their histogram."""
_Emit = Callable[[list[Delta]], None]
_Take = Callable[[Sequence[Token]], bool]
_log_ignored = LogOnce("A request had a field that was ignored", "name")


@dataclass
class _Group:
    """The candidates of one prompt."""

    number: int
    prompt: Prompt
    echo: asyncio.Task[Echo] | None = None
    weighing: asyncio.Task[Weighed] | None = None
    prefilled: bool = False
    finished: int = 0
    best: list[tuple[float, int, list[Delta]]] = field(default_factory=list)
    """For `best_of`, the best `n` of the finished candidates, in order."""


class CompletionJob(Job[Delta]):
    """Each candidate runs in a task of its own, so a slow reader never delays a stop."""

    def __init__(self, plan: Plan, model: ServedModel, ticket: Ticket) -> None:
        tokens = sum(len(prompt.ids) for prompt in plan.prompts)
        super().__init__(model, ticket, tokens, len(plan.prompts) * plan.candidates)
        self.plan = plan
        self.id = plan.reply.request_id or self.id
        self.masks = Masks(plan, ticket.room, model.validator.settings.max_logprob_entries)
        self.named_logprobs: NDArray[np.float32] | None = None
        self._aborted = False
        self._gaps: list[float] = []
        passes = [kind for kind in (plan.scores_prompts, plan.named_ids) if kind]
        self._unscored = len(passes) * len(plan.prompts)
        _log_ignored(plan.ignored)

    @property
    def is_scoring(self) -> bool:
        return self._unscored > 0

    def abort(self) -> None:
        """Choices end with the tokens that they have. Scores and `best_of` need all the work."""
        if self.is_scoring or self.plan.is_ranked:
            super().abort()
        self._aborted = True

    async def batches(self) -> AsyncGenerator[list[Delta]]:
        """Deltas in generation order within each choice, as many at a time as are ready."""
        outbox, pace = self._outbox, Pacer(self._model.engine.info)
        while await self._has_output():
            batch, size = [], 0
            while outbox and size < _BATCH:
                batch.append(outbox.popleft())
                size += 1 + batch[-1].listed
            yield batch
            if size >= _BATCH:
                await pace()

    async def choices(self) -> AsyncGenerator[Delta]:
        """Whole choices, in the order in which they finish. Only now is their size known."""
        pieces: defaultdict[int, list[Delta]] = defaultdict(list)
        pace, size, limit = Pacer(self._model.engine.info), 0, self.plan.reply.max_bytes
        taken, entry_bytes = 0, self.plan.entry_bytes
        async for batch in self.batches():
            taken += sum(len(delta.text) + entry_bytes * delta.listed for delta in batch)
            self._ticket.room.grow(taken)
            for delta in batch:
                pieces[delta.choice].append(delta)
                if delta.finish_reason:
                    choice = fold(pieces.pop(delta.choice))
                    if (size := size + len(choice.text.encode())) > limit:
                        raise invalid(
                            "prompt",
                            f"gave more than the {limit} bytes of text that one reply may hold. "
                            "Ask for fewer or shorter choices.",
                        )
                    yield choice
                    if self._outbox or delta is not batch[-1]:
                        await pace()

    def _emit(self, deltas: list[Delta]) -> None:
        """The reader of whole choices is left asleep until it has one, or much to count."""
        self._outbox.extend(deltas)
        if deltas and (
            self.plan.reply.stream or deltas[-1].finish_reason or len(self._outbox) > _UNCOUNTED
        ):
            self._wake_reader()

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        pace = Pacer(self._model.engine.info)
        previous: list[int] = []
        weigher = Weigher(self.plan, self._model)
        # What a prompt shares with the one before it comes from a cache, if there is one for it.
        reuses = not self.plan.scores_prompts or self._model.scores.store.max_bytes
        for number, prompt in enumerate(self.plan.prompts):
            group = _Group(number, prompt)
            new = len(prompt.ids) - common_prefix(prompt.ids, previous)
            previous = prompt.ids if reuses else []
            size = self._model.limits.vocab_size
            tree = Tree(prompt.healing, self.vocabulary, size) if prompt.healing else None
            for candidate in range(self.plan.candidates):
                load = Load(1, 0) if candidate else Load(1 + len(tree or ()), new)
                permit = await self._acquire(load)
                if self.plan.named_ids and not candidate:
                    await self._score_named(group, self.plan.named_ids)
                if self.plan.scores_prompts and not group.echo:
                    group.echo = tasks.create_task(self._score(group))
                if not (self._ticket.queued or tree):  # The last needs no task of its own.
                    return await self._candidate(group, candidate, permit)
                tasks.create_task(self._candidate(group, candidate, permit))
                if tree and not candidate:
                    group.weighing = weigher.start(tree, permit.split(Load(len(tree), 0)), tasks)
                await asyncio.sleep(0)  # Let it start, so that its cost is paced too.
                await pace()
        return None

    async def _score(self, group: _Group) -> Echo:
        top_k, ranked_k = self.plan.reply.logprobs or 0, self.plan.reply.prompt_logprobs or 0
        if self._scores_next_token(group.prompt):
            width = max(top_k, 2)  # The second best shows whether the best is in a tie.
        else:
            width = max(top_k, 1) if self.plan.lists_prompts else 1
        width = min(max(width, ranked_k), self._model.limits.max_logprobs)
        ids, window = group.prompt.ids, self._model.engine.info.limits.window
        end = min(len(ids), window - 1)  # The row after the prompt is the greedy next token.
        request = ScoreRequest(ids, self.plan.namespace, 1, end, width)
        scores = await self._model.scores.score(request)
        self._unscored -= 1
        self._prefilled(group, scores.cached)
        return Echo(group.prompt, scores.rows, top_k, ranked_k)

    async def _score_named(self, group: _Group, named: NamedIds) -> None:
        width = max(map(len, named.rows))
        padded = np.array([row + [-1] * (width - len(row)) for row in named.rows], np.int64)
        logprobs, cached = await self._model.engine.score_named(
            group.prompt.ids, self.plan.namespace, named.start, padded.clip(0)
        )
        if np.isnan(logprobs).any():
            raise not_numbers()
        logprobs[padded < 0] = -np.inf
        self.named_logprobs = logprobs
        self._unscored -= 1
        self._prefilled(group, cached)

    def _scores_next_token(self, prompt: Prompt) -> bool:
        """Evaluation harnesses ask for one greedy token, which scoring finds anyway."""
        scored = self.plan.scores_prompts
        return scored and prompt.max_tokens == 1 and self.plan.sampling.picks_likeliest

    async def _candidate(self, group: _Group, candidate: int, permit: Permit) -> None:
        plan, prompt = self.plan, group.prompt
        seed = candidate_seed(prompt.seed, candidate)
        choice = Choice(
            plan, prompt, self.vocabulary, group.number * plan.reply.n + candidate, seed
        )
        kept: list[Delta] = []
        emit = kept.extend if plan.is_ranked else self._emit

        echo = await group.echo if group.echo else None
        try:
            emit(choice.start(echo))
            if prompt.healing or (plan.bans.strings and prompt.max_tokens):
                await self._generate_in_attempts(group, choice, permit, emit)
            elif (
                self._scores_next_token(prompt) and echo is not None and (token := echo.likeliest())
            ):
                self.completion_tokens += 1
                choice.note_weights(self._model.weight_version)
                emit(choice.push(token))
            elif not choice.finished:
                await self._generate(group, choice, permit, emit)
            while not choice.finished:
                before = choice.sampled
                emit(choice.end(None, "abort"))
                self.completion_tokens += choice.sampled - before
        finally:
            self._model.metrics.completion_tokens.inc(choice.sampled)
            self._model.metrics.between_tokens.drain(self._gaps)
        if plan.is_ranked:
            self._rank(group, (-choice.mean_logprob, candidate, kept))
        permit.release()

    async def _generate(self, group: _Group, choice: Choice, permit: Permit, emit: _Emit) -> None:
        def take(tokens: Sequence[Token]) -> bool:
            before = choice.sampled
            emit(choice.extend(tokens))
            self.completion_tokens += choice.sampled - before
            return not choice.finished

        prompt = group.prompt
        attempt = Attempt(prompt.ids, self.plan.sampling, prompt.max_tokens, choice.seed)
        await self._sample(group, permit, attempt, take, choice)

    async def _generate_in_attempts(
        self, group: _Group, choice: Choice, permit: Permit, emit: _Emit
    ) -> None:
        attempts = Attempts(self.plan, group.prompt, self._model.limits.window, choice)

        def take(tokens: Sequence[Token]) -> bool:
            for token in tokens:
                before = choice.sampled
                emit(attempts.push(token))
                self.completion_tokens += choice.sampled - before
                if not attempts.wanted:
                    return False
            return True

        async def heal(weighing: Awaitable[Weighed]) -> bool:
            attempts.heal((await weighing).spellings)
            return attempts.wanted

        if weighing := group.weighing:
            if weighing.done():
                await heal(weighing)
            else:
                # Most prompts keep their own spelling, so that starts while all are being weighed.
                attempt = attempts.attempt()
                await self._sample(group, permit, attempt, take, choice, lambda: heal(weighing))
        pace = Pacer(self._model.engine.info)
        while not (choice.finished or self._aborted):
            if weighing and (token := attempts.drawn):
                choice.note_weights(weighing.result().weight_version)
                take([token])
                await pace()
            else:
                await self._sample(group, permit, attempts.attempt(), take, choice)

    async def _sample(
        self,
        group: _Group,
        permit: Permit,
        attempt: Attempt,
        take: _Take,
        choice: Choice,
        confirm: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """Run one sequence in the engine, until `take` wants no more of its tokens.

        If the sequence is a guess, its first tokens wait for `confirm` to say whether it was right.
        """
        if self._aborted:
            return
        delivery = Delivery(
            self.plan.reply.stream, lambda ids: self._aborted or choice.could_end(ids)
        )
        request = GenerateRequest(attempt.ids, self.plan.namespace, *attempt[1:], delivery)
        model, previous, gaps = self._model, None, self._gaps
        async with aclosing(model.engine.generate(request)) as steps:
            async for tokens, cached, masks in steps:
                now = time.monotonic()
                if previous is None:
                    self._prefilled(group, cached)
                    permit.prefilled()
                    if confirm and not await confirm():
                        return
                elif tokens:
                    gaps.append((now - previous) / len(tokens))
                    if len(gaps) >= _UNOBSERVED:
                        model.metrics.between_tokens.drain(gaps)
                previous = now
                choice.note_weights(model.weight_version)
                if masks:
                    self.masks.add(choice.index, choice.sampled, masks)
                if not take(tokens) or self._aborted:
                    return
        raise CompletionError("The engine ended a sequence early.", status=500)

    def _rank(self, group: _Group, result: tuple[float, int, list[Delta]]) -> None:
        n = self.plan.reply.n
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
            self._record_prefill(cached)
