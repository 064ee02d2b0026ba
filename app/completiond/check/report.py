"""Run the checks against a server, and print a line for each."""

from collections.abc import Callable

import httpx

from completiond.check.checks import CHECKS, limits_for
from completiond.check.client import CheckFailed, Client
from completiond.core.errors import StartupError, first_line

_FAILURES = (CheckFailed, httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError)
"""The last three come of a reply that does not have our shape."""


def run_checks(url: str, api_key: str | None, show: Callable[[str], None]) -> bool:
    """Whether all checks pass. The URL may also be that of /v1 or of /v1/completions."""
    url = url if "://" in url else f"http://{url}"
    url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    with httpx.Client(headers=headers, timeout=httpx.Timeout(300, connect=10)) as http:
        try:
            http.base_url = httpx.URL(url)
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
    if isinstance(error, CheckFailed | httpx.HTTPError | httpx.InvalidURL):
        return first_line(error)
    return f"the reply is not that of a current completiond ({error!r:.120})"
