"""Starts the engine and the request processes, spreads connections over them, and ends them."""

import asyncio
import gc
import logging
import multiprocessing
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryDirectory

from completiond.core.errors import StartupError
from completiond.engines import children
from completiond.engines.children import Children
from completiond.engines.peers import PEERS, Tally
from completiond.server import several
from completiond.server.http import HttpServer
from completiond.server.several import request_process
from completiond.service.loading.start import SharedEngine

log = logging.getLogger(__name__)
_SECONDS_TO_EXIT = 10
"""For a request process, beyond its time to drain."""


async def supervise(
    engine: SharedEngine,
    server: HttpServer,
    listener: socket.socket,
    keys: list[str],
    announce: Callable[[str], None],
) -> int:
    """Until all is ready, `server` answers that the model is loading. Returns the exit status."""
    with TemporaryDirectory(prefix="completiond-", ignore_cleanup_errors=True) as folder:
        PEERS.join(engine.processes, 0, Path(folder))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        # The imports are done once, while the model loads, and the processes share their memory.
        forkserver.set_forkserver_preload([request_process.__name__, *engine.modules])
        forkserver.ensure_running()
        ours = Children()
        ours.adopt(process.pid for process in children.descendants())
        try:
            joins = await server.unless_signalled(asyncio.to_thread(engine.start))
            processes = []
            for index, join in enumerate(joins):
                place = request_process.Place(len(joins), index, Path(folder), engine.pids)
                arguments = place, engine.settings, keys, join
                starting = asyncio.to_thread(_Process, index, arguments, ours)
                processes.append(await server.unless_signalled(starting))
            description = await server.unless_signalled(_until_ready(engine, processes))
            gc.enable()
            _stop_answering(server)
            accepting = asyncio.create_task(_hand_out(listener, processes))
            announce(f"{description}, {len(processes)} request processes")
            try:
                return await _until_stopped(engine, server, processes)
            finally:
                accepting.cancel()
        finally:
            ours.kill()


class _Process:
    def __init__(self, index: int, arguments: tuple[object, ...], ours: Children) -> None:
        """Blocks until the process has taken its arguments."""
        self.index, self.connections = index, 0
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel.setblocking(False)
        with theirs:
            context = multiprocessing.get_context("forkserver")
            process = context.Process(target=request_process.main, args=(theirs, *arguments))
            process.start()
        ours.adopt(filter(None, [process.pid]))

    async def receive(self) -> bytes:
        """Nothing, once the process has gone."""
        with suppress(ConnectionError):
            return await asyncio.get_running_loop().sock_recv(self.channel, several.MESSAGE_BYTES)
        return b""

    async def send(self, message: bytes) -> None:
        """A process that is frozen misses it, and is killed in the end."""
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.get_running_loop().sock_sendall(self.channel, message)

    def take(self, connection: socket.socket) -> bool:
        try:
            socket.send_fds(self.channel, [several.CONNECTION], [connection.fileno()])
        except OSError:  # It has gone, or has not kept up.
            return False
        self.connections += 1
        return True

    async def ends_well(self) -> bool:
        finished = await self.receive() == several.DONE
        await self.receive()
        PEERS.forget(self.index)
        return finished


async def _until_ready(engine: SharedEngine, processes: list[_Process]) -> str:
    """Returns what the processes say of the engine."""
    text, starting = b"", {asyncio.create_task(process.receive()) for process in processes}
    while starting:
        done, starting = await asyncio.wait(starting, timeout=1)
        for message in done:
            kind, _, text = message.result().partition(b" ")
            if kind != several.READY:
                raise StartupError(text.decode(errors="ignore") or "A request process has died.")
        if engine.dead:
            raise StartupError("The engine died at its first requests. The log says why.")
    return text.decode()


def _stop_answering(server: HttpServer) -> None:
    for each in server.servers:
        each.close()
    for connection in list(server.server_state.connections):
        connection.shutdown()


async def _hand_out(listener: socket.socket, processes: list[_Process]) -> None:
    """Each connection goes to the process with the fewest, since a client may keep it open."""
    closed = Tally(several.CLOSED).parts
    listener.setblocking(False)

    def load(process: _Process) -> tuple[float, int]:
        return process.connections - closed[process.index], process.connections

    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # A client gave up in the queue, or the system is short of files.
            await asyncio.sleep(0.01)
            continue
        with connection:
            while not any(each.take(connection) for each in sorted(processes, key=load)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def _until_stopped(
    engine: SharedEngine, server: HttpServer, processes: list[_Process]
) -> int:
    """vLLM greets each process only once, so none can be replaced. The others drain, and exit."""
    endings = [asyncio.create_task(process.ends_well()) for process in processes]
    signalled = asyncio.create_task(server.signalled.wait())
    while not (server.signals or engine.dead or any(ending.done() for ending in endings)):
        await asyncio.wait([signalled, *endings], timeout=1, return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
    status = int(not server.signals)
    if status and not engine.dead:
        log.error("A request process has died")
    sent: list[bytes] = []
    with suppress(TimeoutError):
        async with asyncio.timeout(engine.settings.shutdown_grace + _SECONDS_TO_EXIT):
            while not all(ending.done() for ending in endings):
                order = None
                if engine.dead and several.ENGINE_DIED not in sent:
                    log.error("The engine has died")
                    order = several.ENGINE_DIED
                elif len(sent) < min(server.signals + status, 2):
                    order = several.STOP
                if order:
                    sent.append(order)
                    for process in processes:
                        await process.send(order)
                await asyncio.wait(endings, timeout=0.1)
    return status or int(not all(ending.done() and ending.result() for ending in endings))
