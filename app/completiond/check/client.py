"""The calls that the checks make."""

import json
import secrets
from typing import Any

import httpx

Json = dict[str, Any]


class CheckFailed(Exception):
    """The message says what the server got wrong."""


class Client:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self.model: Json = _checked(http.get("/v1/models")).json()["data"][0]

    def tokenize(self, text: str) -> list[int]:
        reply = _checked(self._http.post("/tokenize", json={"prompt": text}))
        ids: list[int] = reply.json()["tokens"]
        return ids

    def complete(self, prompt: str | list[int], **fields: Any) -> Json:
        reply: Json = self._post(prompt, fields).json()
        return reply

    def choice(self, prompt: str | list[int], **fields: Any) -> Json:
        choice: Json = self.complete(prompt, **fields)["choices"][0]
        return choice

    def streamed_choice(self, prompt: str | list[int], **fields: Any) -> Json:
        """The choice that the chunks of a stream add up to."""
        lines = self._post(prompt, fields | {"stream": True}).content.split(b"\n")
        *events, last = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data")]
        if last != b"[DONE]":
            raise CheckFailed(f"the stream ended with {last.decode()[:200]}")
        pieces = [json.loads(event)["choices"][0] for event in events]
        return {
            **pieces[-1],
            "text": "".join(piece["text"] for piece in pieces),
            "token_ids": [token for piece in pieces for token in piece["token_ids"]],
            "logprobs": {
                name: [value for piece in pieces for value in piece["logprobs"][name]]
                for name in pieces[0]["logprobs"]
            },
        }

    def _post(self, prompt: str | list[int], fields: Json) -> httpx.Response:
        defaults = {
            # With a new salt nothing is cached, so equal requests are computed in equal steps.
            "cache_salt": secrets.token_hex(8),
            "ignore_eos": True,
            "skip_special_tokens": False,
            "return_token_ids": True,
            "logprobs": 1,
        }
        body = {"prompt": prompt} | defaults | fields
        return _checked(self._http.post("/v1/completions", json=body))


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code != 200:
        raise CheckFailed(f"HTTP {response.status_code}: {' '.join(response.text.split())[:200]}")
    return response
