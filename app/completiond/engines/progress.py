"""Tell an engine that is stuck from one that is idle or merely slow."""

import time

from completiond.engines.peers import Tally


class Progress:
    """Enter it for each sequence in progress, and call `beat` after each step of the engine.

    Idle time is not counted, but neither does it forgive: clients that give up on a frozen engine
    do not make it look well again. vLLM may tell of a step to only one request process, so the
    beats of all count for each.
    """

    def __init__(self, rank: int = 0) -> None:
        self._paused = False
        self._active, self._silence, self._since, self._beats = (
            Tally(f"{name} {rank}") for name in ("active", "silence", "since", "beats")
        )
        self.beat()

    def __enter__(self) -> None:
        if not self._active.own:
            self._settle()
        self._active.add(1)

    def __exit__(self, *_: object) -> None:
        if self._active.own == 1:
            self._settle()
        self._active.add(-1)

    @property
    def active(self) -> int:
        return int(self._active.total)

    def set_paused(self, paused: bool) -> None:
        """The engine has just answered, and takes no step while a trainer has paused it."""
        self.beat()
        self._paused = paused

    def beat(self) -> None:
        self._silence.own = 0.0
        self._since.own = self._beats.own = time.monotonic()

    @property
    def stalled_for(self) -> float:
        now = time.monotonic()
        parts = zip(self._active.parts, self._silence.parts, self._since.parts, strict=True)
        return max(self._silent_for(now, *part) for part in parts)

    def _settle(self) -> None:
        now = time.monotonic()
        silence = self._silent_for(now, self._active.own, self._silence.own, self._since.own)
        self._silence.own, self._since.own = silence, now

    def _silent_for(self, now: float, active: float, silence: float, since: float) -> float:
        if active and not self._paused:
            silence += now - since
        return min(silence, now - max(self._beats.parts))
