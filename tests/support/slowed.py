"""The server, with an embedded engine that takes at most 40 steps a second.

    python -m tests.support.slowed ARGUMENTS

A tiny model makes a hundred tokens in 30 ms, which is too soon for a test to interrupt it.
"""

import time

from completiond import cli
from completiond.engines.embedded.scheduling.scheduler import Scheduler


def schedule(self, schedule=Scheduler.schedule):
    if batch := schedule(self):
        time.sleep(0.025)
    return batch


if __name__ == "__main__":
    Scheduler.schedule = schedule
    cli.main()
