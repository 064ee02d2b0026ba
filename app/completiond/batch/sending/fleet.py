"""The servers of one model. A request goes to the least busy, and on to another if that fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import orjson

from completiond.batch.sending.identity import Identity
from completiond.batch.sending.server import Away, Response, Server
from completiond.batch.sending.targets import Connect
from completiond.batch.tables.table import tell
from completiond.core.errors import StartupError
from completiond.pipeline import waits

T = TypeVar("T")
_TRIES_AFTER_500 = 2
"""A step that runs out of memory fails all its requests, whichever of them was to blame."""
_REST = 1.0
"""Seconds for which a server that has failed a request is passed over."""
PATIENCE = 600.0
"""Seconds without any answer before a run ends. That is enough for a server to restart. After a
twentieth of it, a silent server's requests go to the others."""


class Refused(Exception):
    """A request that a line needed got an error, which becomes the line's."""

    def __init__(self, response: Response) -> None:
        self.response = response


class Fleet:
    def __init__(self, connects: Sequence[Connect], model: str | None) -> None:
        self._all = list(map(Server, connects))
        self.servers: list[Server] = []
        self.identity = Identity(model)
        self._model = model
        self._frozen: set[Server] = set()
        self._answered = time.monotonic()

    async def meet(self) -> None:
        """A server that cannot be reached now is more likely mistyped or gone than restarting."""
        problems = []
        for server in self._all:
            try:
                await server.request("/health", seconds=30)
                self.servers.append(server)
            except Away as error:
                problems.append(f"Cannot reach {server.url}: {str(error).rstrip('.')}.")
        if not self.servers:
            raise StartupError(" ".join(problems))
        for problem in problems:
            tell(f"{problem} The other servers do its work.")
        for server in self.servers:
            await self._persist(self.identity.meet, [server])

    async def expect(self, stored: Mapping[str, str]) -> None:
        await self._persist(lambda server: self.identity.expect(server, stored), self.servers)

    async def post(self, url: str, body: bytes) -> Response:
        """Overload and outages are waited out, so an error in the response is final."""
        failures = 0

        async def attempt(server: Server) -> Response:
            nonlocal failures
            response = await server.send(url, body)
            if response["status_code"] == 500 and (failures := failures + 1) <= _TRIES_AFTER_500:
                raise Away("HTTP 500")
            await self.identity.check(server, body, response["body"])
            return response

        return await self._persist(attempt, self.servers)

    async def call(self, url: str, **fields: Any) -> Any:
        """The reply's body. Raises `Refused`."""
        response = await self.post(url, orjson.dumps({"model": self._model} | fields))
        if "error" in response["body"]:
            raise Refused(response)
        return response["body"]

    async def get(self, url: str) -> Any:
        async def attempt(server: Server) -> Any:
            if (response := await server.send(url))["status_code"] != 200:
                raise StartupError(f"{server.url} has no {url}. Run this release of the server.")
            return response["body"]

        return await self._persist(attempt, self.servers)

    async def watch(self) -> None:
        """Raise once all servers have frozen. While one is healthy, a reply may take any time."""
        while True:
            await asyncio.sleep(PATIENCE / 100)
            servers = self.servers or self._all
            await asyncio.gather(*(server.check_health(PATIENCE / 50) for server in servers))
            latest = max(server.alive_at for server in servers)
            if time.monotonic() - latest > PATIENCE:
                raise _no_answer("it is not healthy")
            frozen = {server for server in servers if latest - server.alive_at > PATIENCE / 20}
            for server in frozen - self._frozen:
                tell(f"{server.url} does not answer. The other servers do its work.")
                server.recall()
            self._frozen = frozen

    async def aclose(self) -> None:
        for server in self._all:
            await server.aclose()

    async def _persist(
        self, attempt: Callable[[Server], Awaitable[T]], servers: Sequence[Server]
    ) -> T:
        pauses = waits()
        while True:
            server = min(servers, key=lambda each: (*self._trouble(each), each.load))
            server.load += 1
            try:
                result = await attempt(server)
            except Away as error:
                server.failed_at = time.monotonic()
                if server.failed_at - self._answered > PATIENCE:
                    raise _no_answer(str(error)) from None
            else:
                self._answered = time.monotonic()
                return result
            finally:
                server.load -= 1
            if all(any(self._trouble(each)) for each in servers):
                await asyncio.sleep(next(pauses))

    def _trouble(self, server: Server) -> tuple[bool, bool]:
        return server in self._frozen, time.monotonic() - server.failed_at < _REST


def _no_answer(problem: str) -> StartupError:
    return StartupError(f"The server does not answer: {problem}. Run again to resume.")
