"""The middleware for what happens around every request, however it ends."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from completiond.core.errors import CompletionError, server_failed
from completiond.engines.base import TRACE_HEADERS
from completiond.server.health import PROBES
from completiond.service.metrics import Metrics

log = logging.getLogger(__name__)
_READ = {b"x-request-id", b"traceparent", b"tracestate"}
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


class Exchange:
    """Gives the request an id, counts it, and logs one line without its text."""

    def __init__(
        self,
        app: ASGIApp,
        metrics: Metrics,
        refuse: Callable[[str, CompletionError], Response],
        root: str,
    ) -> None:
        """A proxy may have taken the prefix `root` off a path, or left it on."""
        self._app, self._root = app, root
        self._metrics = metrics
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        if self._root and f"{scope['path']}/".startswith(f"{self._root}/"):
            scope["path"] = scope["path"].removeprefix(self._root)
        scope["path"] = scope["path"].rstrip("/") or "/"
        outcome: dict[str, int] = {}
        scope["outcome"] = outcome
        headers = {name: value for name, value in scope["headers"] if name in _READ}
        request_id = headers.pop(b"x-request-id", b"").decode("latin-1")
        # A connection's next request may start in this one's context, so it is always set.
        trace = {name.decode(): value.decode("latin-1") for name, value in headers.items()}
        TRACE_HEADERS.set(trace or None)
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)
        status = 0

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            with ExitStack() as scope["owned"]:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if status and isinstance(error, TimeoutError):
                status = 408  # The client stopped reading. Returning drops its connection.
            else:
                log.exception("A request failed", extra={"fields": {"id": request_id}})
                if not status:
                    await self._refuse(scope["path"], server_failed())(scope, receive, send_with_id)
        finally:
            # A stream's status line is long gone, so its job tells how it really ended.
            ending = outcome.pop("status", status)
            status = ending if status == 200 else status or 499
            route, path = getattr(scope.get("route"), "path", "other"), scope["path"]
            self._metrics.requests.labels(route, status).inc()
            if path not in PROBES:
                line = {"id": request_id, "method": scope["method"], "path": path[:200]}
                line |= {"status": status, "ms": round(1000 * (time.monotonic() - started))}
                _log_request(line | outcome)


def _log_request(fields: dict[str, object]) -> None:
    """`log.info` would also search the stack for its caller."""
    if log.isEnabledFor(logging.INFO):
        record = logging.LogRecord(log.name, logging.INFO, "", 0, "request", (), None)
        record.fields = fields
        log.handle(record)
