"""The request processes of one server, and the few numbers that they share."""

import asyncio
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

_CELL = 8
_POLL_SECONDS = 0.02


@dataclass
class Peers:
    """This process's place among them. By default it is the only one."""

    count: int = 1
    index: int = 0
    folder: Path | None = None
    """Private to the server. It has the tallies, and a socket for each process."""

    def join(self, count: int, index: int, folder: Path) -> None:
        """Call this before making any tally."""
        self.count, self.index, self.folder = count, index, folder

    def socket(self, index: int) -> str:
        return f"{self.folder}/{index}.sock"

    def forget(self, index: int) -> None:
        """A process has died, so what it had in hand no longer counts."""
        assert self.folder
        for path in self.folder.glob("*.tally"):
            _mapped(path)[index] = 0


PEERS = Peers()


class Tally:
    """A number of which each process has a part. Each writes only its own, so none needs a lock.

    A limit on a total can be passed by what the other processes take in the same instant.
    """

    __slots__ = ("_index", "parts")

    def __init__(self, name: str) -> None:
        """A lone process shares nothing, so there two tallies of one name are apart."""
        self._index = PEERS.index
        if PEERS.folder:
            self.parts = _mapped(PEERS.folder / f"{sha256(name.encode()).hexdigest()}.tally")
        else:
            self.parts = memoryview(bytearray(_CELL)).cast("d")

    @property
    def own(self) -> float:
        return self.parts[self._index]

    @own.setter
    def own(self, value: float) -> None:
        self.parts[self._index] = value

    @property
    def total(self) -> float:
        return sum(self.parts)

    @property
    def of_peers(self) -> float:
        return self.total - self.own

    def add(self, amount: float) -> None:
        self.parts[self._index] += amount

    def exceeds(self, limit: float) -> bool:
        """Whether the total is past the limit, and this process has more than its share."""
        return self.total > limit and self.own > limit / len(self.parts)


class Poller:
    """For those who wait on a tally, since a peer that frees room cannot wake them."""

    def __init__(self, look: Callable[[], None]) -> None:
        self._look, self._is_due = look, False

    def look_again(self) -> None:
        if PEERS.count > 1 and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._now)

    def _now(self) -> None:
        self._is_due = False
        self._look()


def _mapped(path: Path) -> "memoryview[float]":
    with path.open("a+b") as file:
        file.truncate(_CELL * PEERS.count)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
