import subprocess
from contextlib import suppress

import psutil

from completiond.engines.children import Children, kill
from tests.support.servers import wait_for


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_engines_processes_are_killed_and_the_hosts_are_not():
    hosts = subprocess.Popen(["sleep", "60"])
    core = subprocess.Popen(["sh", "-c", "sleep 60; exit"])
    (worker,) = wait_for(psutil.Process(core.pid).children)
    try:
        children = Children()
        children.adopt([core.pid])
        worker.suspend()
        core.kill()  # Its frozen worker is now an orphan.
        core.wait()
        children.kill()
        wait_for(lambda: not running(worker))
        assert hosts.poll() is None
    finally:
        kill({worker})
        hosts.kill()
        hosts.wait()
