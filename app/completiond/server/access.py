"""Who may call. Everything is closed unless it is listed as open here."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from completiond.core.errors import CompletionError, shown
from completiond.server.health import PROBES
from completiond.service.log_once import LogOnce
from completiond.settings import Settings

_OPEN = (*PROBES, "/docs", "/openapi.json", "/")
_OPEN_PREFIX = "/playground/"
_log_refused = LogOnce(
    "A page was refused. To allow it, give its origin to --cors-origins. Any site can have the "
    "origin null, as a local file does, so use that one with --api-key",
    "origin",
)


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]


class Cors(CORSMiddleware):
    """A browser does not show a page why it was refused, so the log does."""

    def preflight_response(self, request_headers: Headers) -> Response:
        if not self.is_allowed_origin(origin := request_headers["origin"]):
            _log_refused([origin])
        return super().preflight_response(request_headers)


class Access:
    def __init__(
        self,
        app: ASGIApp,
        keys: list[str],
        origins: list[str],
        refuse: Callable[[str, CompletionError], Response],
        *,
        public_metrics: bool,
    ) -> None:
        self._open = (*_OPEN, "/metrics") if public_metrics else _OPEN
        self._app = app
        self._digests = list({_digest(key.encode()) for key in keys})
        self._origins = origins
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._objection(scope) if scope["type"] == "http" else None
        if error and (error.status == 403 or scope["method"] == "OPTIONS"):
            _log_refused(Headers(scope=scope).getlist("origin")[:1])
        await (self._refuse(scope["path"], error) if error else self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> CompletionError | None:
        path = scope["path"]
        if scope["method"] in ("GET", "HEAD") and (
            path in self._open or path.startswith(_OPEN_PREFIX)
        ):
            return None
        headers = Headers(scope=scope)
        if self._digests:
            offered = [_digest(key) for key in _offered_keys(headers)]
            matches = [
                one for one in offered for known in self._digests if hmac.compare_digest(one, known)
            ]
            if matches:
                if len(self._digests) > 1:
                    scope["client_key"] = _digest(matches[0]).hex()
                return None
            message = "The API key is wrong." if offered else "Send an API key, as a Bearer token."
            return CompletionError(message, status=401, code="invalid_api_key")
        # Browsers send plain-text POSTs anywhere without asking, and we read any body as JSON.
        origin = headers.get("origin")
        if origin is None or origin.lower() in self._origins or "*" in self._origins:
            return None
        if _is_own(origin, headers.get("host", "")):
            return None
        return CompletionError(
            f"Pages from {shown(origin)} may not use this server. See the `cors_origins` setting.",
            status=403,
            code="origin_not_allowed",
        )


def _digest(key: bytes) -> bytes:
    """Of equal length for any key, so that comparing takes equal time."""
    return hashlib.sha256(key).digest()


def _offered_keys(headers: Headers) -> Iterator[bytes]:
    """Trimmed as bytes. Read as Latin-1, the last byte of "à" would be a space."""
    values = {
        name: headers[name].encode("latin-1").strip()
        for name in ("x-api-key", "api-key", "authorization")
        if name in headers
    }
    yield from values.values()
    scheme, _, rest = values.get("authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield rest.strip()
    elif scheme.lower() == b"basic":
        with suppress(ValueError):
            yield base64.b64decode(rest).partition(b":")[0]


def _is_own(origin: str, host: str) -> bool:
    """Whether a page came from us. Only an address counts: anyone can point a name at loopback."""
    try:
        parts = urlsplit(origin)
        if parts.hostname != "localhost":
            ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return False
    return parts.netloc == host
