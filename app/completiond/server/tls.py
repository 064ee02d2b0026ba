"""The server's certificate, which is read again when its files change."""

import logging
import ssl
from contextlib import suppress

from completiond.core.errors import StartupError
from completiond.settings import Settings

log = logging.getLogger(__name__)


class Tls:
    """`context` is None for a server without a certificate."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._files = [path for path in (settings.ssl_certfile, settings.ssl_keyfile) if path]
        self._files += [settings.ssl_ca_certs] if settings.ssl_ca_certs else []
        self.context: ssl.SSLContext | None = None
        if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
            raise StartupError("`ssl_cert_reqs` needs `ssl_ca_certs`, to check clients against.")
        if not settings.ssl_certfile:
            if self._files or settings.ssl_ciphers:
                raise StartupError("The other TLS settings need `ssl_certfile`.")
            return
        try:
            self._read_at = self._times()
            self.context = self._loaded(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        except OSError as error:
            names = " and ".join(map(str, self._files))
            raise StartupError(f"Cannot use {names} for TLS: {error}.") from None

    def refresh(self) -> None:
        """A renewal replaces one file after another, so a pair that does not match is left."""
        with suppress(OSError):
            if self.context and (times := self._times()) != self._read_at:
                self._read_at = times
                self._loaded(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
                self._loaded(self.context)
                log.info("Read the new TLS certificate")

    def _times(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in self._files]

    def _loaded(self, context: ssl.SSLContext) -> ssl.SSLContext:
        settings = self._settings
        assert settings.ssl_certfile
        # With no password, OpenSSL would ask for that of an encrypted key on the terminal.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
        return context
