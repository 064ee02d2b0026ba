"""The processes that an engine started, so that none outlives it, even frozen or orphaned."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


class Children:
    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()

    def adopt(self, pids: Iterable[int]) -> None:
        """Take on these and their descendants. A program that embeds us has children too."""
        for pid in pids:
            with suppress(psutil.Error):
                self._processes.add(psutil.Process(pid))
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
