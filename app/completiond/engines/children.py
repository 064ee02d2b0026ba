"""The processes that an engine started, so that none outlives it, even frozen or orphaned."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

import psutil

_adopting = threading.RLock()


class Children:
    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()

    @contextmanager
    def adopt(self) -> Iterator[None]:
        """Take on what this thread starts with multiprocessing in the block, and its descendants.

        If the block fails, end them. The system does not record which thread started a process,
        so `start` is watched: other threads may belong to a program that embeds us.
        """
        thread = threading.current_thread()

        def watched(process: BaseProcess) -> None:
            start(process)
            if threading.current_thread() is thread:
                with suppress(psutil.Error):
                    self._processes.add(psutil.Process(process.pid))

        with _adopting:
            start = BaseProcess.start
            BaseProcess.start = watched  # type: ignore[method-assign, assignment]
            try:
                yield
            except BaseException:
                self.kill()
                raise
            finally:
                BaseProcess.start = start  # type: ignore[method-assign]
        self._add_descendants()  # Once a parent has died, its children cannot be found.

    def kill(self) -> None:
        self._add_descendants()
        kill(self._processes)

    def _add_descendants(self) -> None:
        for process in list(self._processes):
            with suppress(psutil.Error):
                self._processes |= descendants(process)


def descendants(parent: psutil.Process | None = None) -> set[psutil.Process]:
    """All but multiprocessing's resource tracker, which frees shared memory once we are gone."""
    found = set()
    for process in (parent or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                found.add(process)
    return found


def kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
