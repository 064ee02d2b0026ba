import socket
from contextlib import ExitStack

import pytest

# These run only when they are named, as by `make test-clusters`.
collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def free_ports():
    def found(count):
        with ExitStack() as held:
            probes = [
                held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
            ]
            return [probe.getsockname()[1] for probe in probes]

    return found
