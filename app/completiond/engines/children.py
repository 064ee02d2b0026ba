"""The processes that an engine started, so that none outlives it, even frozen or orphaned."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


class Children:
    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()

    @contextmanager
    def adopt(self) -> Iterator[None]:
        """Take on every descendant that appears inside the block. If it fails, end them."""
        before = descendants()
        try:
            yield
        except BaseException:
            kill(descendants() - before)
            raise
        self._processes = descendants() - before

    def kill(self) -> None:
        kill(self._processes)


def descendants() -> set[psutil.Process]:
    """All but multiprocessing's resource tracker, which frees shared memory once we are gone."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                found.add(process)
    return found


def kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
