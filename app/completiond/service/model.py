"""The served model: its files, its engine, and the caches and limits that all jobs share."""

import time
from dataclasses import replace
from hashlib import sha256

from completiond.core.validation import Validator
from completiond.engines.base import Engine, Load
from completiond.engines.score_cache import ScoreCache
from completiond.service.fairness import Shares
from completiond.service.metrics import Metrics
from completiond.service.model_files import ModelFiles
from completiond.settings import Settings


class ServedModel:
    def __init__(
        self, settings: Settings, files: ModelFiles, engine: Engine, metrics: Metrics
    ) -> None:
        info = engine.info
        self.name = settings.served_name or settings.model
        self.created = int(time.time())
        self.fingerprint = (
            "fp_" + sha256(f"{files.revision} {info.build}".encode()).hexdigest()[:12]
        )
        self.files = replace(files, tokenizer=files.tokenizer.padded(info.limits.vocab_size))
        self.engine, self.limits = engine, info.limits
        self.metrics = metrics
        names = [self.name, settings.model, *settings.aliases]
        self.validator = Validator(names, settings, info.limits, self.files.tokenizer, files.infill)
        size = int(settings.score_cache_mib * 2**20)
        self.scores = ScoreCache(engine, size, metrics.score_cache_hits.inc)
        self.shares = Shares(info.capacity)
        metrics.active.set_function(lambda: Load(*self.shares.total).sequences)
        metrics.score_cache_bytes.set_function(lambda: self.scores.store.bytes)
