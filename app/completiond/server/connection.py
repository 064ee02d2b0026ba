"""Bounds on a connection between requests, which the application cannot see and uvicorn lacks."""

import asyncio

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from completiond.core.errors import CompletionError
from completiond.dialects.openai.rendering.render import error_body

_MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED = 128
_TOO_LARGE = CompletionError(
    f"The request line and headers are limited to {_MAX_HEAD_BYTES} bytes.",
    status=431,
    code="request_too_large",
)


class Connection(HttpToolsProtocol):
    """A request's line and headers have a limit in bytes, and `client_timeout` to arrive in.

    The clock starts with the connection, or with the first byte after a reply. So it also bounds
    the rest of a body that was refused, which uvicorn reads and discards.
    """

    _head_bytes = 0
    """Since the last complete head or piece of a body, so that trailers are counted too."""
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and (room := _MAX_HEAD_BYTES - self._head_bytes):
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self.transport.is_closing() or len(self.pipeline) > _MAX_PIPELINED:
                return self.transport.close()
            if self._head_bytes == _MAX_HEAD_BYTES:
                self._refuse_head()
        if not (self._timer or self._answering()):
            self._start_timer()
        return None

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse_head(self) -> None:
        if self._answering():
            self.transport.close()
            return
        body = orjson.dumps(error_body(_TOO_LARGE))
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
        # Closing on unread data would reset the connection, and the client could lose the reply.
        if self.transport.can_write_eof():  # TLS cannot, and there the timer closes it.
            self.transport.write_eof()

    def _start_timer(self) -> None:
        seconds = self.config.app.state.settings.client_timeout  # type: ignore[union-attr]
        self._timer = self.loop.call_later(seconds, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
