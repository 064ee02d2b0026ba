"""What a whole command costs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

COMPLETIOND = [sys.executable, "-m", "completiond"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    written_mib: float
    stdout: str
    stderr: str


def run(*command: object) -> Cost:
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        peak = 0
        # The peak in `usage` would include this process's own, from before the exec.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            memory = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", memory))])
            time.sleep(0.05)
        _, status, usage = ended
        seconds, process.returncode = time.perf_counter() - started, status
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{stderr.read()[-3000:]}")
        sizes = peak / 2**10, usage.ru_oublock / 2**11
        return Cost(seconds, usage.ru_utime + usage.ru_stime, *sizes, stdout.read(), stderr.read())
