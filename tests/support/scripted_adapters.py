"""A scripted server that checks and copies real adapters."""

import asyncio
from contextlib import closing, contextmanager

from completiond.engines.base import bad_adapter
from completiond.service.adapters.copies import Copies
from completiond.service.adapters.layers import read_layers
from completiond.service.loading.source import locate_model
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from tests.support.scripted import ScriptedEngine, scripted_server


class AdaptedEngine(ScriptedEngine):
    def __init__(self, refuses):
        super().__init__()
        self.script = [300]
        self.adapters, self.used, self.active_at_removal = {}, [], []
        self.refuses = refuses

    def generate(self, request):
        self._use(request.namespace.adapter)
        return super().generate(request)

    async def score(self, request):
        self._use(request.namespace.adapter)
        return await super().score(request)

    async def add_adapter(self, adapter):
        if self.refuses:
            self.refused = adapter
            raise bad_adapter("is refused.")
        self.adapters[adapter.digest] = adapter

    async def remove_adapter(self, digest):
        self.active_at_removal.append(self.active)
        del self.adapters[digest]

    def _use(self, digest):
        assert digest is None or digest in self.adapters
        self.used.append(digest)


def copies_for(settings, source=None, whole=False):
    source = source or locate_model(settings)
    return Copies(settings, source, read_layers(settings, source, whole=whole))


@contextmanager
def adapter_server(model, refuses=False, **settings):
    engine = AdaptedEngine(refuses)
    with scripted_server(engine, model=model, served_name="tiny", **settings) as server:
        settings, served = server.service.settings, server.service.model
        server.copies = copies_for(settings)
        service = Service(settings, served.files, server.engine, Metrics(), server.copies)
        server.app.state.service, server.app.state.metrics = service, service.model.metrics
        with closing(service):
            asyncio.run(service.start())
            server.service = service
            yield server
