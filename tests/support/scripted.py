"""An engine that follows a script, and a server around it on a thread or in its own process."""

import asyncio
import math
import os
import random
import sys
import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import uvicorn

from completiond.core.choices.events import Token
from completiond.core.request.options import EngineLimits
from completiond.engines.base import (
    EngineInfo,
    Load,
    NamedScores,
    Rows,
    Scores,
    Step,
    engine_died,
)
from completiond.server.app import create_app
from completiond.server.connection import Connection
from completiond.server.listener import listen, local_url
from completiond.server.process import serve
from completiond.service.loading.model_files import load_model_files
from completiond.service.loading.source import locate_model
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings, load_settings, read_keys
from tests.support.servers import SMOL, Client, wait_for

VOCAB = 49152


def true_rows(ids, start, last, top_k):
    """Made-up logprobs that depend on the whole prefix, as a model's do."""
    rows_ids, rows_logprobs = [], []
    state = ids[0]
    for at in range(1, last + 1):
        if at >= start:
            top = [(state + rank) % 4 + 4 * (rank // 4) for rank in range(top_k)]
            row = [ids[at] if at < len(ids) else top[0], *top]
            rows_ids.append(row)
            rows_logprobs.append(
                [-1 - (token - state) % 4 - token // 4 * 4 - state / 2**20 for token in row]
            )
        state = (state * 31 + ids[min(at, len(ids) - 1)] + 7) % 1_000_003
    return Rows(
        np.array(rows_ids, np.int32),
        np.array(rows_logprobs, np.float32),
        np.array([-row[0] for row in rows_logprobs], np.int32),
    )


def _greedy_with(ids, named):
    def after(*token):
        return true_rows([*ids, *token], len(ids), len(ids), 1).tokens()[0]

    return after()._replace(top=[after(token)[:2] for token in named])


class ScriptedControl:
    """It records what is loaded, and freezes nothing."""

    world_size = 1

    def __init__(self, engine):
        self.config = {
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": {"backend": "scripted"},
        }
        self._engine, self.loaded, self._receiving = engine, [], False

    async def _nothing(self, *_, **__):
        pass

    pause = resume = forget = connect = _nothing

    async def load(self, folder):
        self.loaded.append(folder)

    async def receive(self, info):
        self._receiving = True

    async def commit(self):
        self._receiving = False

    def abandon(self):
        self._engine.dead = self._receiving


class ScriptedEngine:
    def __init__(self, window=8192, capacity=(64, math.inf), vocab_size=VOCAB, **limits):
        self.info = EngineInfo(
            EngineLimits("scripted", window, vocab_size, **limits),
            Load(*capacity),
            "",
            "cpu",
            "float32",
        )
        self.dead = False
        self.control = ScriptedControl(self)
        self.stalled_for = 0
        self.pause = 0
        """Seconds before each token and each score."""
        self.script = None
        """The ids to emit, or else random ones from the seed."""
        self.generated, self.openings, self.scored, self.active = [], [], [], 0
        self._is_held = False

    @contextmanager
    def held(self):
        """Until the block ends, a sequence gets only its first token, and no score is finished."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    async def _wait(self, *, may_hold=True):
        await asyncio.sleep(self.pause)
        while may_hold and self._is_held:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def start(self):
        pass

    async def check(self, sampling, opening):
        pass

    async def generate(self, request):
        ids, _, sampling, max_tokens, seed, opening, _ = request
        self.generated.append((ids, sampling))
        self.openings.append(opening)
        if sampling.logprob_token_ids and not sampling.temperature:
            yield Step([_greedy_with(ids, sampling.logprob_token_ids)], 0)
            return
        self.active += 1
        draws = random.Random(seed)
        top = [(300 + rank, -1.5 - rank) for rank in range(sampling.logprobs or 0)]
        try:
            for at in range(max_tokens):
                await self._wait(may_hold=at > 0)
                if self.dead:
                    raise engine_died()
                token = self.script[at] if self.script else 1000 + draws.getrandbits(12)
                if not at and opening.allowed:
                    token = draws.choice(opening.allowed)
                yield Step([Token(token, -token / 1000, top)], 0)
        finally:
            self.active -= 1

    async def score(self, request):
        ids, _, start, last, top_k, _ = request
        self.scored.append((ids, start))
        await self._wait()
        return Scores(true_rows(ids, start, last, top_k), start - 1)

    async def score_named(self, ids, namespace, start, named):
        await self._wait()
        return NamedScores((-5 - named % 7).astype(np.float32), start)

    async def first_tokens(self, constraint):
        return np.ones(self.info.limits.vocab_size, bool)

    def close(self):
        pass


@cache
def model_files(model=SMOL, chat_template=None):
    settings = Settings(model=model, chat_template=chat_template)
    return load_model_files(settings, locate_model(settings))


@contextmanager
def scripted_server(engine=None, key=None, **settings):
    """Real uvicorn, since httpx's ASGI transport neither streams nor disconnects."""
    settings = Settings(**{"port": 0, "api_key": [key] if key else []} | settings)
    metrics, engine = Metrics(), engine or ScriptedEngine()
    app = create_app(settings, metrics, read_keys(settings))
    files = model_files(settings.model, settings.chat_template)
    app.state.service = Service(settings, files, engine, metrics)
    config = uvicorn.Config(app, http=Connection, log_config=None, lifespan="off", ws="none")
    server = uvicorn.Server(config)
    listener = listen(settings, has_key=False)
    client = Client(local_url(listener), key)
    client.app, client.engine, client.service = app, engine, app.state.service
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    client.thread = thread
    try:
        wait_for(lambda: server.started)
        with client.http:
            yield client
    finally:
        server.should_exit = server.force_exit = True
        thread.join(10)


def _load(settings, metrics):
    engine = ScriptedEngine(capacity=(1024, math.inf))
    engine.pause = float(os.environ.get("SCRIPTED_PAUSE", 0))
    return Service(settings, model_files(), engine, metrics)


if __name__ == "__main__":
    sys.exit(serve(load_settings({"port": sys.argv[-1]}), _load))
