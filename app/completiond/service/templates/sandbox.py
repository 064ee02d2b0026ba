"""The server's side of `worker`."""

from typing import Any

from completiond.core.errors import invalid
from completiond.engines.pool import Pool
from completiond.settings import Settings

MAX_TEMPLATE_CHARS = 2**17


class Sandbox:
    def __init__(self, settings: Settings) -> None:
        self._allowed = settings.trust_request_chat_template
        greeting = {"max_chars": settings.max_prompt_chars}
        self._pool = Pool(__package__, 2, lambda: greeting)
        self.close = self._pool.close

    async def render(self, arguments: dict[str, Any]) -> str:
        """`arguments` are those of transformers' `render_jinja_template`."""
        if not self._allowed:
            raise invalid("chat_template", "needs the setting `trust_request_chat_template`.")
        reply = await self._pool.run(arguments, lambda reply: reply)
        if not reply or "problem" in reply:
            problem = reply["problem"] if reply else "it takes too long."
            raise invalid("chat_template", f"could not be rendered: {problem}")
        return str(reply["text"])
