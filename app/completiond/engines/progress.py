"""Tell an engine that is stuck from one that is idle or merely slow."""

import time


class Progress:
    """Enter it for each sequence in progress, and call `beat` after each step of the engine.

    Idle time is not counted, but neither does it forgive: clients that give up on a frozen engine
    do not make it look well again.
    """

    def __init__(self) -> None:
        self.active = 0
        self._paused = False
        self._silence = 0.0
        self._since = time.monotonic()

    def __enter__(self) -> None:
        self._settle()
        self.active += 1

    def __exit__(self, *_: object) -> None:
        self._settle()
        self.active -= 1

    def set_paused(self, paused: bool) -> None:
        """The engine has just answered, and takes no step while a trainer has paused it."""
        self.beat()
        self._paused = paused

    def beat(self) -> None:
        self._silence, self._since = 0.0, time.monotonic()

    @property
    def stalled_for(self) -> float:
        is_due = self.active and not self._paused
        return self._silence + (time.monotonic() - self._since if is_due else 0.0)

    def _settle(self) -> None:
        self._silence, self._since = self.stalled_for, time.monotonic()
