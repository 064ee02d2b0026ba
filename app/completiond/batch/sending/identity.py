"""Which weights answer. A server may be restarted with another model, or reload an adapter."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import orjson

from completiond.batch.sending.server import Away, Server
from completiond.core.errors import StartupError, shown

ANOTHER_MODEL = "another model, revision, engine, dtype, window or release"


class Mismatch(Exception):
    """Its text ends the sentence "The output was begun with"."""


class Identity:
    def __init__(self, default: str | None) -> None:
        self._default = default
        self.name = self.fingerprint = self.digest = ""
        """Those of the model for requests that name none."""
        self._fingerprints: dict[str, str] = {}
        """For each model and adapter that has answered a line, by name."""
        self._adapters: set[str] = set()
        """Those that a server had at the start."""

    async def meet(self, server: Server) -> None:
        """The first server sets the model, and the others must have the same."""
        try:
            models = (await server.request("/v1/models")).json()["data"]
            server.window = models[0]["max_model_len"]
            self._adapters |= {model["id"] for model in models if model.get("parent")}
            reply = await _probe(server, self._default)
            if self._default and "error" in reply:
                raise StartupError(f"{server.url} does not serve {self._default}.")
            self._check_model(server, reply)
        except (ValueError, LookupError, TypeError):
            await _probe(server, self._default)  # It tells of a wrong key, or a busy server.
            raise StartupError(f"{server.url} does not answer as completiond.") from None
        except Mismatch:
            raise StartupError(
                f"{server.url} has {ANOTHER_MODEL} than the server before it: its fingerprint is "
                f"{reply['system_fingerprint']}, and not {self.fingerprint}."
            ) from None

    async def expect(self, server: Server, stored: Mapping[str, str]) -> None:
        """`stored` has the fingerprint of each name that answered in an earlier run."""
        for name, fingerprint in stored.items():
            if name != self.name:
                self._fingerprints[name] = fingerprint
                if "error" not in (reply := await _probe(server, name)):
                    await self._check_weights(server, reply)

    async def check(self, server: Server, request: bytes, reply: dict[str, Any]) -> None:
        name = orjson.loads(request).get("model")
        known = isinstance(name, str) and (name in self._fingerprints or name in self._adapters)
        if "error" in reply:
            # An error does not say who gave it, and is final only if the server is the same.
            await self._check_server(server, name if known else self._default)
        elif "model" not in reply:
            if reply.get("system_fingerprint", self.fingerprint) != self.fingerprint:
                raise Mismatch(ANOTHER_MODEL)
        elif known and reply["model"] != name:  # With the alias "*", the base has answered.
            raise _gone(name)
        else:
            await self._check_weights(server, reply)

    async def _check_weights(self, server: Server, reply: dict[str, Any]) -> None:
        name, fingerprint = reply["model"], reply["system_fingerprint"]
        if name not in self._fingerprints:  # It is an adapter, unless the model is another.
            await self._check_server(server, self._default)
        if self._fingerprints.setdefault(name, fingerprint) != fingerprint:
            raise Mismatch(f"another model, adapter or window as {shown(name, 400)}")

    async def _check_server(self, server: Server, name: str | None) -> None:
        """Stop unless the server is the same, and still has the model or adapter of this name."""
        if "error" in (reply := await _probe(server, name)):
            raise _gone(name)
        if name == self._default:
            self._check_model(server, reply)
        else:
            await self._check_weights(server, reply)

    def _check_model(self, server: Server, reply: dict[str, Any]) -> None:
        """The window counts too, since it decides the score of a long document."""
        fingerprint = reply["system_fingerprint"]
        digest = sha256(f"{fingerprint} {server.window}".encode()).hexdigest()[:12]
        if self.digest not in ("", digest):
            raise Mismatch(ANOTHER_MODEL)
        self.name, self.fingerprint, self.digest = self.name or reply["model"], fingerprint, digest
        self._fingerprints[reply["model"]] = fingerprint


async def _probe(server: Server, model: str | None) -> Any:
    body = orjson.dumps({"prompt": "a", "max_tokens": 0, "model": model})
    if (response := await server.send("/v1/completions", body))["status_code"] == 500:
        raise Away("HTTP 500")
    return response["body"]


def _gone(name: str | None) -> StartupError:
    return StartupError(
        f"The server no longer answers for {shown(name or 'its model', 400)}. Restore it, and run "
        "again to resume."
    )
