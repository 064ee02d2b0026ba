"""What every dialect and the Python API call. A request is admitted, validated, and run:

with service.admit() as ticket, await service.completion(ticket, fields) as job:
    ...
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from completiond.core.errors import CompletionError, respelt
from completiond.core.loglikelihood.plan import plan_loglikelihood
from completiond.core.options import DialectOptions
from completiond.engines.base import Engine, engine_died
from completiond.service.admission import Admission, Ticket
from completiond.service.completion import CompletionJob
from completiond.service.loglikelihood import LoglikelihoodJob
from completiond.service.metrics import Metrics
from completiond.service.model import ServedModel
from completiond.service.model_files import ModelFiles
from completiond.service.offload import checkpoint, offload
from completiond.settings import Settings


class Service:
    def __init__(
        self, settings: Settings, files: ModelFiles, engine: Engine, metrics: Metrics
    ) -> None:
        self.settings = settings
        self.model = ServedModel(settings, files, engine, metrics)
        self.admission = Admission(settings, metrics)

    @property
    def condition(self) -> Literal["ready", "draining", "dead", "stalled"]:
        if self.model.engine.dead:
            return "dead"
        if self.admission.draining:
            return "draining"
        return "stalled" if self.model.engine.stalled_for > self.settings.stall_timeout else "ready"

    def admit(self) -> AbstractContextManager[Ticket]:
        if self.model.engine.dead:
            raise engine_died()
        return self.admission.admit()

    async def completion(
        self, ticket: Ticket, fields: Mapping[str, Any], options: DialectOptions | None = None
    ) -> CompletionJob:
        """A job that is ready to start. Every refusal comes from here, before anything is sent."""
        model, options = self.model, options or DialectOptions()
        try:
            planning = offload(fields, lambda: model.validator.plan(fields, options, checkpoint))
            plan = await ticket.run(planning)
            await ticket.run(model.engine.check(plan.widest_sampling))
        except CompletionError as error:
            raise respelt(error, options.spelling) from None
        return CompletionJob(plan, model, ticket)

    async def loglikelihood(self, ticket: Ticket, fields: Mapping[str, Any]) -> LoglikelihoodJob:
        validator = self.model.validator
        planning = offload(fields, lambda: plan_loglikelihood(validator, fields, checkpoint))
        return LoglikelihoodJob(await ticket.run(planning), self.model, ticket)
