"""Which weights each adapter's name stands for. Weights stay while a name or a request has them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from completiond.core.errors import CompletionError, StartupError, invalid, overloaded, shown
from completiond.engines.base import Adapter, Engine
from completiond.engines.peers import Tally
from completiond.service.adapters.copies import Copies, Lent
from completiond.service.metrics import AdapterUse
from completiond.settings import Settings

log = logging.getLogger(__name__)
MAX_CHANGES = 64
"""Loads and unloads in progress. They run one at a time."""


class Named(NamedTuple):
    digest: str
    path: str
    """As it was given."""
    created: int
    use: AdapterUse


def _named(name: str, digest: str, path: str) -> Named:
    use = AdapterUse(*(Tally(f"{state} on {name}") for state in AdapterUse._fields))
    return Named(digest, path, int(time.time()), use)


class Adapters:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        copies: Copies | Lent | None,
        reserved: Collection[str],
    ) -> None:
        """`reserved` are the served model's own names."""
        self._settings, self._engine = settings, engine
        self._copies = copies if isinstance(copies, Copies) else None
        self._reserved = reserved
        self._configured = copies.configured if copies else {}
        self.named = {
            name: _named(name, adapter.digest, settings.adapters[name])
            for name, adapter in self._configured.items()
        }
        self._in_engine: dict[str, Adapter] = {}
        self._requests = Counter[str]()
        self._lock = asyncio.Lock()
        self._changes = 0
        self._sweeps: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Give the engine the configured adapters. That needs the loop that serves."""
        for name, adapter in self._configured.items():
            try:
                await self._add(adapter)
            except CompletionError as error:
                place = self._settings.adapters[name]
                raise StartupError(f"Cannot load {place}. {error.message}") from None
            _note_unused(name, adapter)

    @contextmanager
    def pinned(self, digest: str) -> Iterator[None]:
        """Keep these weights for the length of the block, whatever becomes of their name."""
        self._requests[digest] += 1
        try:
            yield
        finally:
            self._requests[digest] -= 1
            if not self._requests[digest]:
                del self._requests[digest]
                if digest in self._unused():
                    self._sweeps.add(task := asyncio.create_task(self._sweep_in_turn()))
                    task.add_done_callback(self._sweeps.remove)

    async def load(self, name: str, path: str, *, replace: bool) -> str:
        """Returns a sentence on what the adapter has that is not served, or nothing."""
        async with self._change(name) as copies:
            most = self._settings.max_adapters
            if name in self.named and not replace:
                raise invalid("lora_name", "is already loaded. Set `load_inplace` to replace it.")
            if name not in self.named and len(self.named) >= most:
                raise invalid("lora_name", f"would pass `max_adapters`, {most}. Unload one first.")
            if len(self._in_engine) >= 2 * most:
                raise overloaded(f"has {2 * most} adapters, counting replaced ones still in use")
            adapter = await asyncio.to_thread(copies.add, path)
            try:
                await self._add(adapter)
            except Exception:
                await asyncio.to_thread(copies.remove, adapter)
                raise
            self.named[name] = _named(name, adapter.digest, path)
            log.info("Loaded the adapter %s from %s", shown(name, 200), shown(path, 400))
            return _note_unused(name, adapter)

    async def unload(self, name: str) -> None:
        async with self._change(name):
            if not self.named.pop(name, None):
                message = f"`lora_name` is {shown(name)}, but no such adapter is loaded."
                raise CompletionError(
                    message, param="lora_name", status=404, code="model_not_found"
                )
            log.info("Unloaded the adapter %s", shown(name, 200))

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    @asynccontextmanager
    async def _change(self, name: str) -> AsyncIterator[Copies]:
        if not (self._settings.adapter_dir and self._copies):
            raise CompletionError("Loading and unloading adapters needs the setting `adapter_dir`.")
        if name in self._reserved:
            raise invalid("lora_name", f"is {shown(name)}, which is a name of the served model.")
        if self._changes >= MAX_CHANGES:
            raise overloaded(f"has {MAX_CHANGES} loads and unloads of adapters in progress")
        self._changes += 1
        try:
            async with self._lock:
                yield self._copies
                await self._sweep()
        finally:
            self._changes -= 1

    async def _add(self, adapter: Adapter) -> None:
        if adapter.digest not in self._in_engine:
            await self._engine.add_adapter(adapter)
            self._in_engine[adapter.digest] = adapter

    def _unused(self) -> set[str]:
        named = {each.digest for each in self.named.values()}
        return self._in_engine.keys() - named - self._requests.keys()

    async def _sweep(self) -> None:
        """Only a name leads a request to weights, and names change only under the lock."""
        for digest in self._unused():
            adapter = self._in_engine.pop(digest)
            await self._engine.remove_adapter(digest)
            assert self._copies
            await asyncio.to_thread(self._copies.remove, adapter)

    async def _sweep_in_turn(self) -> None:
        async with self._lock:
            await self._sweep()


def _note_unused(name: str, adapter: Adapter) -> str:
    if not adapter.unused:
        return ""
    note = f"The base model's {' and '.join(adapter.unused)} will be used, and not the adapter's."
    log.warning("Adapter %s: %s", shown(name, 200), note)
    return note
