"""What every dialect and the Python API call. A request is admitted, validated, and run:

with service.admit() as ticket, await service.completion(ticket, fields) as job:
    ...
"""

from collections.abc import Awaitable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from completiond.core.errors import CompletionError, StartupError, respelt
from completiond.core.loglikelihood.plan import LoglikelihoodPlan, plan_loglikelihood
from completiond.core.planning.distributions import DistributionsPlan, plan_distributions
from completiond.core.planning.plan import Plan
from completiond.core.request.options import DialectOptions
from completiond.engines.base import Engine, engine_died
from completiond.service.adapters.copies import Copies, Lent
from completiond.service.admission.offload import checkpoint, offload
from completiond.service.admission.tickets import Admission, Kind, Ticket
from completiond.service.jobs.completion import CompletionJob
from completiond.service.jobs.distributions import DistributionsJob
from completiond.service.jobs.loglikelihood import LoglikelihoodJob
from completiond.service.loading.model_files import ModelFiles
from completiond.service.metrics import Metrics
from completiond.service.model import ServedModel
from completiond.service.templates.sandbox import Sandbox
from completiond.service.training.pauses import Training
from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.service.training.checkpoints import Checkpoints

P = TypeVar("P", Plan, LoglikelihoodPlan, DistributionsPlan)


class Service:
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        engine: Engine,
        metrics: Metrics,
        copies: Copies | Lent | None = None,
        checkpoints: "Checkpoints | None" = None,
    ) -> None:
        self.settings = settings
        self.model = ServedModel(settings, files, engine, metrics, copies)
        self.admission = Admission(settings, metrics)
        self.training = Training(settings, self.model, checkpoints)
        self.templates = Sandbox(settings)

    async def start(self) -> None:
        """Finish loading, on the loop that will serve. Raises `StartupError`."""
        await self.model.engine.start()
        if self.settings.deterministic and not self.model.engine.info.deterministic:
            raise StartupError(
                f"`deterministic` is set, but the {self.model.limits.name} engine cannot run "
                f"{self.settings.model} deterministically on this device. The log says why."
            )
        await self.model.adapters.start()

    def close(self) -> None:
        """May block."""
        self.templates.close()
        try:
            self.model.engine.close()
        finally:
            self.model.adapters.close()

    @property
    def condition(self) -> Literal["ready", "draining", "dead", "stalled"]:
        if self.model.engine.dead:
            return "dead"
        if self.admission.draining:
            return "draining"
        return "stalled" if self.model.engine.stalled_for > self.settings.stall_timeout else "ready"

    def admit(self, kind: Kind = "requests") -> AbstractContextManager[Ticket]:
        if self.model.engine.dead:
            raise engine_died()
        return self.admission.admit(kind)

    async def completion(
        self, ticket: Ticket, fields: Mapping[str, Any], options: DialectOptions | None = None
    ) -> CompletionJob:
        """A job that is ready to start. Every refusal comes from here, before anything is sent."""
        model, options = self.model, options or DialectOptions()

        async def prepare() -> Plan:
            plan = await offload(fields, lambda: model.validator.plan(fields, options, checkpoint))
            await model.engine.check(*plan.widest_sequence)
            ticket.queued = len(plan.prompts) * plan.candidates
            await ticket.room.reserve(plan.prompt_bytes)
            await self.training.let_in()
            return plan

        return CompletionJob(await self._planned(prepare(), ticket, fields, options), model, ticket)

    async def loglikelihood(
        self, ticket: Ticket, fields: Mapping[str, Any], options: DialectOptions
    ) -> LoglikelihoodJob:
        validator = self.model.validator

        async def prepare() -> LoglikelihoodPlan:
            plan = await offload(
                fields, lambda: plan_loglikelihood(validator, fields, options, checkpoint)
            )
            await ticket.room.reserve(plan.reply_bytes)
            await self.training.let_in()
            return plan

        plan = await self._planned(prepare(), ticket, fields, options)
        return LoglikelihoodJob(plan, self.model, ticket)

    async def distributions(self, ticket: Ticket, fields: Mapping[str, Any]) -> DistributionsJob:
        async def prepare() -> DistributionsPlan:
            plan = await offload(fields, lambda: plan_distributions(self.model.validator, fields))
            await ticket.room.reserve(plan.reply_bytes)
            await self.training.let_in()
            return plan

        plan = await self._planned(prepare(), ticket, fields, DialectOptions())
        return DistributionsJob(plan, self.model, ticket)

    async def _planned(
        self, plan: Awaitable[P], ticket: Ticket, fields: Mapping[str, Any], options: DialectOptions
    ) -> P:
        try:
            planned = await ticket.run(plan)
            # This comes after planning, during which adapters may have been loaded and unloaded.
            namespace = self.model.namespace(ticket, fields.get("model"), planned.namespace.salt)
        except CompletionError as error:
            raise respelt(error, options.spelling) from None
        return replace(planned, namespace=namespace)
