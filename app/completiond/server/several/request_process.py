"""A server like any other, but for where its connections, its engine and its signals come from."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from completiond.core.errors import StartupError
from completiond.engines.base import engine_died
from completiond.engines.children import Children
from completiond.engines.peers import PEERS, Tally
from completiond.server import several
from completiond.server.connection import Connection
from completiond.server.http import HttpServer, Interrupted, describe, run_loop
from completiond.server.logs import configure_logging
from completiond.server.several.polls import Polls
from completiond.service.loading.start import Join
from completiond.settings import Settings


class Place(NamedTuple):
    count: int  # type: ignore[assignment]
    index: int  # type: ignore[assignment]
    folder: Path
    engine_pids: list[int]


def main(
    channel: socket.socket, place: Place, settings: Settings, keys: list[str], join: Join
) -> None:
    # A terminal and systemd signal every process, and the supervisor passes on one of its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    configure_logging(as_json=settings.log_format == "json")
    PEERS.join(place.count, place.index, place.folder)
    try:
        status = run_loop(_Server(settings, keys, channel, place.engine_pids).work(join))
    except StartupError as error:
        channel.send((several.FAILED + f" {error}".encode())[: several.MESSAGE_BYTES])
        status = 1
    except Interrupted:
        status = 1
    if not status:
        with suppress(OSError):
            channel.send(several.DONE)
    sys.exit(status)


class _Server(HttpServer):
    def __init__(
        self, settings: Settings, keys: list[str], channel: socket.socket, engine_pids: list[int]
    ) -> None:
        super().__init__(settings, keys)
        self.app.add_middleware(Polls, settings)
        self._channel, self._closed = channel, Tally(several.CLOSED)
        self._engine = Children()
        self._engine.adopt(engine_pids)
        self._opening: set[asyncio.Task[None]] = set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        pass

    async def work(self, join: Join) -> int:
        with ExitStack() as closers:
            async with self.running([]):
                self._channel.setblocking(False)
                self.loop.add_reader(self._channel, self._read_channel)
                service = await self.unless_signalled(asyncio.to_thread(join, self.metrics))
                closers.callback(service.close)
                await self.open(service)
                peers = await self.loop.create_unix_server(
                    lambda: Connection(self.config, self.server_state, {}),
                    PEERS.socket(PEERS.index),
                )
                self._channel.send(several.READY + f" {describe(service)}".encode())
                try:
                    return await self.until_stopped(service)
                finally:
                    peers.close()
                    self.loop.remove_reader(self._channel)
                    self._channel.shutdown(socket.SHUT_RD)  # Connections now go to the others.

    def _read_channel(self) -> None:
        try:
            message, descriptors, *_ = socket.recv_fds(self._channel, several.MESSAGE_BYTES, 1)
        except BlockingIOError:
            return
        except ConnectionError:
            message, descriptors = b"", []
        if message == several.CONNECTION:
            self._opening.add(task := asyncio.create_task(self._adopt(descriptors)))
            task.add_done_callback(self._opening.remove)
            return
        if not message:  # The supervisor was killed, so nothing else would end the engine.
            self.loop.remove_reader(self._channel)
            self._engine.kill()
        if message != several.STOP and (service := self.app.state.service):
            service.admission.end_all(engine_died())
        self.ask_to_stop()

    async def _adopt(self, descriptors: list[int]) -> None:
        """There is no descriptor if this process has too many files open."""
        protocol = _Counted(self.config, self.server_state, {})
        protocol.closed = self._closed
        try:
            (descriptor,) = descriptors
            connection = socket.socket(fileno=descriptor)
            connection.set_inheritable(False)
            await self.loop.connect_accepted_socket(
                lambda: protocol, connection, ssl=self.config.ssl
            )
        except (OSError, ValueError):
            protocol.count_as_closed()


class _Counted(Connection):
    closed: Tally | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.count_as_closed()
        super().connection_lost(exc)

    def count_as_closed(self) -> None:
        if self.closed:
            self.closed.add(1)
            self.closed = None
