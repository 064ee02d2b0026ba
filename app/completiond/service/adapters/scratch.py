"""The folder for a process's copies of adapters. The next start removes one that a kill left."""

import shutil
import socket
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import FileLock

LOCK = "lock"


class Scratch:
    def __init__(self) -> None:
        # Several hosts may share the folder, and one cannot always see another's locks.
        prefix = f"completiond-adapters-{socket.gethostname()}."
        for lock in Path(gettempdir()).glob(f"{prefix}{'?' * 8}/{LOCK}"):
            # A folder with no copy in it may be about to be locked.
            with suppress(OSError):
                if any(path != lock for path in lock.parent.iterdir()):
                    with FileLock(lock, timeout=0):
                        shutil.rmtree(lock.parent)
        self._folder = TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        self.path = Path(self._folder.name)
        # The system lets go of this when the process ends, however that happens.
        self._lock = FileLock(self.path / LOCK, thread_local=False)
        self._lock.acquire()

    def close(self) -> None:
        self._lock.release()
        self._folder.cleanup()
