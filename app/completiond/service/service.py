"""The door that every dialect and the Python API go through."""

import time
from collections.abc import Mapping
from contextlib import closing
from hashlib import sha256
from typing import Any, Literal

from completiond.core.errors import CompletionError, respelt, unavailable
from completiond.core.plan import Plan
from completiond.core.rules import Style
from completiond.core.validation import Validator
from completiond.engines.base import Engine, Load, engine_died
from completiond.engines.score_cache import ScoreCache
from completiond.service.admission import Admission, Ticket
from completiond.service.aside import aside, checkpoint
from completiond.service.fairness import Shares
from completiond.service.job import Backend, Job
from completiond.service.metrics import Metrics
from completiond.service.model_files import ModelFiles
from completiond.settings import Settings


class Service:
    def __init__(
        self, settings: Settings, files: ModelFiles, engine: Engine, metrics: Metrics
    ) -> None:
        self.settings = settings
        self.files = files
        self.engine = engine
        self.name = settings.served_name or settings.model
        self.started = int(time.time())
        self.draining = False
        self.admission = Admission(settings)
        tokenizer, abilities = files.tokenizer, engine.info.abilities
        tokenizer.vocabulary.pad(abilities.vocab_size)
        self.validator = Validator(
            [self.name, settings.model, *settings.aliases],
            settings,
            abilities,
            tokenizer,
            files.infill,
        )
        scores = ScoreCache(
            engine, int(settings.score_cache_mib * 2**20), metrics.score_cache_hits.inc
        )
        shares = Shares(engine.info.capacity)
        fingerprint = sha256(f"{files.revision} {engine.info.build}".encode()).hexdigest()[:12]
        self._backend = Backend(
            engine, scores, shares, metrics, tokenizer.vocabulary, self.name, f"fp_{fingerprint}"
        )
        self._jobs: set[Job] = set()
        self._ended: CompletionError | None = None
        metrics.pending.set_function(lambda: self.pending)
        metrics.queued.set_function(lambda: sum(job.queued for job in self._jobs))
        metrics.active.set_function(lambda: Load(*shares.total).sequences)
        metrics.score_cache_bytes.set_function(lambda: scores.store.bytes)

    @property
    def pending(self) -> int:
        return len(self.admission.tickets)

    @property
    def condition(self) -> Literal["ready", "draining", "dead", "stalled"]:
        if self.engine.dead:
            return "dead"
        if self.draining:
            return "draining"
        return "stalled" if self.engine.stalled_for > self.settings.stall_timeout else "ready"

    def arrive(self) -> Ticket:
        """Count a request as in hand until its ticket is closed, or refuse it."""
        if self.engine.dead:
            raise engine_died()
        if self.draining:
            raise shutting_down()
        if self._ended:
            raise self._ended
        return self.admission.admit()

    async def submit(
        self,
        fields: Mapping[str, Any],
        style: Style | None = None,
        ticket: Ticket | None = None,
    ) -> Job:
        """Validate and start a request. Its job takes over the place of its `ticket`.

        Every refusal happens here, before anything is sent.
        """
        ticket = ticket or self.arrive()
        with closing(ticket):
            plan = await ticket.run(self._plan(fields, style or Style()))
            place = ticket.transfer()

        def release(job: Job) -> None:
            self._jobs.discard(job)
            place.close()

        job = Job(plan, self._backend, release)
        self._jobs.add(job)
        return job

    async def _plan(self, fields: Mapping[str, Any], style: Style) -> Plan:
        try:
            plan = await aside(fields, lambda: self.validator.plan(fields, style, checkpoint))
            await self.engine.check(plan.sampling)
        except CompletionError as error:
            raise respelt(error, style.spelling) from None
        return plan

    def end_all(self, error: CompletionError) -> None:
        self._ended = error
        for ticket in self.admission.tickets:
            ticket.interrupt(error)
        for job in self._jobs:
            job.fail(error)


def shutting_down() -> CompletionError:
    return unavailable("The server is shutting down.", "shutting_down")
