"""The served model: its files, its engine, and the caches and limits that all jobs share."""

import asyncio
import secrets
import time
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from completiond.core.errors import invalid, shown
from completiond.core.planning.plan import CacheNamespace
from completiond.core.planning.validation import Validator
from completiond.engines.base import Engine
from completiond.engines.peers import PEERS
from completiond.engines.sampling.token_sets import bitmap
from completiond.engines.score_cache import ScoreCache
from completiond.service.adapters.copies import Copies, Lent
from completiond.service.adapters.registry import Adapters
from completiond.service.admission.fairness import Shares
from completiond.service.admission.tickets import Identity, Ticket
from completiond.service.loading.fingerprint import fingerprint, model_fingerprint
from completiond.service.loading.model_files import ModelFiles
from completiond.service.metrics import Metrics
from completiond.settings import Settings


class RunningJob(Protocol):
    spans_update: bool

    @property
    def is_scoring(self) -> bool: ...

    def abort(self) -> None: ...

    def finish_unread(self) -> None: ...


class ServedModel:
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        engine: Engine,
        metrics: Metrics,
        copies: Copies | Lent | None,
    ) -> None:
        info = engine.info
        self.name = settings.served_name or settings.model
        """What answers a request that names no model. It may be an adapter's name."""
        self.created = int(time.time())
        self.base_name = settings.model if self.name in settings.adapters else self.name
        self.fingerprint = model_fingerprint(settings, files, info)
        self.files = replace(files, tokenizer=files.tokenizer.padded(info.limits.vocab_size))
        self.engine, self.limits = engine, info.limits
        self.metrics = metrics
        names = [self.name, settings.model, *settings.aliases]
        self.adapters = Adapters(settings, engine, copies, names)
        self.validator = Validator(
            names, settings, info.limits, self.files.tokenizer, files.infill, self.adapters.named
        )
        size = int(settings.score_cache_mib * 2**20 / PEERS.count)
        self.scores = ScoreCache(
            engine, size, metrics.score_cache_hits.inc, metrics.score_cache_bytes
        )
        self.shares = Shares(info.capacity, metrics.active)
        self.weight_version = "default"
        self.jobs: dict[asyncio.Task[None], RunningJob] = {}
        metrics.adapter_slots = (engine.control.config.get("lora_config") or {}).get("max_loras", 0)
        metrics.adapters = lambda: {name: each.use for name, each in self.adapters.named.items()}

    @cached_property
    def word_starts(self) -> bytes:
        """The tokens that show a word to have ended: those that begin with a space, and EOS."""
        tokenizer = self.files.tokenizer
        vocabulary = tokenizer.vocabulary
        return bitmap([*vocabulary.within(b" "), *vocabulary.beyond(b" "), *tokenizer.eos_ids])

    def note_new_weights(self, version: str) -> None:
        """Hashing them would take as long as loading them, so the fingerprint is merely new."""
        self.weight_version, self.fingerprint = version, fingerprint(secrets.token_hex())
        for job in self.jobs.values():
            job.spans_update = True

    def resolve(self, name: str | None) -> str:
        """The adapter, or else the base, that a request's `model` stands for."""
        self.validator.check_model(name)
        return name if name in self.adapters.named or name == self.base_name else self.name

    def namespace(self, ticket: Ticket, name: str | None, salt: str | None) -> CacheNamespace:
        """All clients' names are equally long, so no salt can reach into another's caches."""
        return CacheNamespace(ticket.client + (salt or "") or None, self._pin(ticket, name))

    def _pin(self, ticket: Ticket, name: str | None) -> str | None:
        """Hold a request to the weights that its `model` has now. Returns an adapter's digest."""
        if ticket.path_name in self.adapters.named:
            if name and name != ticket.path_name:
                raise invalid("model", f"contradicts the adapter {shown(ticket.path_name)}.")
            name = ticket.path_name
        if not (adapter := self.adapters.named.get(name := self.resolve(name))):
            return None
        ticket.identity = Identity(name, fingerprint(self.fingerprint, adapter.digest))
        ticket.adapter_use = adapter.use
        ticket.pins.enter_context(self.adapters.pinned(adapter.digest))
        return adapter.digest
