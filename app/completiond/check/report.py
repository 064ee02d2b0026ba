"""Run the checks against a server, and print a line for each."""

from collections.abc import Callable

import httpx

from completiond.check.checks import CHECKS, limits_for
from completiond.check.client import CheckFailed, Client
from completiond.client import client_options
from completiond.core.errors import StartupError, first_line

_FAILURES = (CheckFailed, httpx.HTTPError, LookupError, TypeError, ValueError)
"""The last three come of a reply that does not have our shape."""


def run_checks(url: str, api_key: str | None, show: Callable[[str], None]) -> bool:
    """Whether all checks pass."""
    with httpx.Client(
        **client_options(url, api_key), timeout=httpx.Timeout(300, connect=10)
    ) as http:
        try:
            client = Client(http)
            limits = limits_for(client.model)
        except _FAILURES as error:
            raise StartupError(f"Cannot check {url}: {_reason(error)}") from None
        mode = "deterministic" if client.model["deterministic"] else "not deterministic"
        show(f"{client.model['id']}, {client.model['dtype']}, {mode}\n")
        passed = True
        for name, check in CHECKS.items():
            try:
                verdict, found = "ok", check(client, limits)
            except _FAILURES as error:
                verdict, found, passed = "FAIL", _reason(error), False
            show(f"{verdict:<5} {name:<23} {found}")
        return passed


def _reason(error: Exception) -> str:
    if isinstance(error, CheckFailed | httpx.HTTPError):
        return first_line(error)
    return f"the reply is not that of a current completiond ({error!r:.120})"
