"""Threads that each drive one child process, for work that only a kill can interrupt.

A process starts when it is first needed, and runs `main` of a package's module `worker`.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeVar

from completiond.core.errors import CompletionError

T = TypeVar("T")
Message = dict[str, Any]
_STACK_BYTES = 16 * 2**20

_START = """
import importlib, sys
name, *sys.path = sys.argv[1:]
importlib.import_module(f"{name}.worker").main()
"""


class _Worker:
    def __init__(self, package: str) -> None:
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                _START,
                package,
                *sys.path,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Rust's panics would fill the log.
            # Otherwise numpy starts a thread for each of the host's cores.
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the server, which may want to finish first.
        )
        self.ready = False
        self.kill = self._process.kill
        self.close = weakref.finalize(self, _end, self._process)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Message) -> Message | None:
        """Its reply, or None if it ended first."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
            return dict(json.loads(self._process.stdout.readline()))
        self.close()
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # Leaving the block closes its pipes and waits for it.
        process.kill()


class Pool:
    def __init__(self, package: str, size: int, greeting: Callable[[], Message]) -> None:
        """`greeting` makes the first message for a new worker."""
        self._package, self._greeting = package, greeting
        self._threads = ThreadPoolExecutor(size, package)
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[Any], Message, Callable[[Message], Any]]] = deque()
        # Taking from both ends in turn starves nobody, and keeps no newcomer behind a backlog.
        self._takes = cycle([self._waiting.popleft, self._waiting.pop])
        self._idle: list[_Worker] = []
        self._busy: dict[Future[Any], _Worker] = {}
        self._closed = False

    async def run(self, message: Message, finish: Callable[[Message], T]) -> T | None:
        """`finish` of a worker's reply, on a thread, or None if the worker ended over it."""
        result: Future[T | None] = Future()
        job = (result, message, finish)
        with self._lock:
            if self._closed:
                raise _failed()
            self._waiting.append(job)
            # llguidance recurses through a grammar, and some systems give a thread little stack.
            usual = threading.stack_size(_STACK_BYTES)
            try:
                self._threads.submit(self._work)
            finally:
                threading.stack_size(usual)
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            with self._lock:
                if job in self._waiting:
                    self._waiting.remove(job)
                elif worker := self._busy.pop(result, None):
                    worker.kill()
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._busy.values():
                worker.kill()
            while self._idle:
                self._idle.pop().close()
        self._threads.shutdown(wait=False)

    def _work(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            result, message, finish = next(self._takes)()
            if not result.set_running_or_notify_cancel():
                return
            try:
                worker = self._busy[result] = self._worker()
            except (OSError, CompletionError):
                result.set_exception(_failed())
                return
        try:
            worker.ready = worker.ready or worker.ask(self._greeting()) is not None
            reply = worker.ask(message) if worker.ready else None
            with self._lock:
                wanted = self._busy.pop(result, None) is not None and not self._closed
                if wanted and reply:
                    self._idle.append(worker)
            if not (wanted and worker.ready):
                worker.close()
                raise _failed()
            result.set_result(finish(reply) if reply else None)
        except Exception as error:
            result.set_exception(error)

    def _worker(self) -> _Worker:
        if self._closed:
            raise _failed()
        while self._idle:
            if (worker := self._idle.pop()).alive:
                return worker
        return _Worker(self._package)


def _failed() -> CompletionError:
    return CompletionError("The process for constraints or templates could not run.", status=500)
