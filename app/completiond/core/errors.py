"""The two errors that users see: a refused or failed request, and a server that cannot start."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FIELD = re.compile(r"(?<![\w\]])`(\w+)")
_EFFECTS = re.compile(
    r"(?<![a-z])(?:(?P<most>max)|(?P<least>min)|(?P<start>start|bos)|(?P<stop>stop)"
    r"|(?P<allow>allow|permit|force|whitelist)|(?P<show>add|include|keep|enable|return|logprob)"
    r"|(?P<ban>ban|bad|block|blacklist|forbid|suppress|deny|disallow)"
    r"|(?P<omit>skip|ignore|remove|strip|exclude|disable|negative|non|no(?![a-z])))"
)
"""Words that give a name its effect. Two names can be close in spelling and far apart in these."""


class CompletionError(Exception):
    """A request that was refused or that failed. `status` is its HTTP status.

    Messages put field names in backticks, so that a dialect can respell them.
    """

    def __init__(
        self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    @property
    def type(self) -> str:
        """The kind of error, in OpenAI's words."""
        if self.status >= 500:
            return "server_error"
        return _TYPES.get(self.status, "invalid_request_error")


class StartupError(Exception):
    """A setting, model or port that keeps completiond from starting, told in one line."""


class Conflict(CompletionError):
    """A field's value is refused beside those of `others`."""

    def __init__(self, field: str, complaint: str, others: Sequence[str]) -> None:
        super().__init__(f"`{field}` {complaint}", param=field)
        self.others = others


def invalid(field: str, complaint: str, *, code: str | None = None) -> CompletionError:
    return CompletionError(f"`{field}` {complaint}", param=field, code=code)


def incompatible(field: str, other: str) -> Conflict:
    return Conflict(field, f"cannot be combined with `{other}`.", [other])


@contextmanager
def as_startup_error(describe: Callable[[Exception], str], what: str) -> Iterator[None]:
    """Libraries that read files raise all kinds. `describe` words the cause in one line."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{what}: {describe(error)}") from error


def unavailable(message: str, code: str) -> CompletionError:
    return CompletionError(message, status=503, code=code)


def server_failed() -> CompletionError:
    return CompletionError("The server failed on this request.", status=500)


def overloaded(state: str) -> CompletionError:
    return CompletionError(f"The server {state}. Try again.", status=429, code="overloaded")


def respell(text: str, spelling: Mapping[str, str]) -> str:
    """Replace our field names in a message by the client's."""
    return _FIELD.sub(lambda match: "`" + spelling.get(match[1], match[1]), text)


def respelt(error: CompletionError, spelling: Mapping[str, str]) -> CompletionError:
    param = error.param and spelling.get(error.param, error.param)
    message = respell(error.message, spelling)
    return CompletionError(message, param=param, status=error.status, code=error.code)


def shown(value: object, limit: int = 80) -> str:
    """A client's value as a short piece of ASCII, safe in any message."""
    text = ""
    for part in json.JSONEncoder(default=repr).iterencode(
        value[:limit] if isinstance(value, str) else value
    ):
        text += part[: limit + 1]
        if len(text) > limit:
            return text[:limit] + "..."
    return text


def hint(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, if one is near and has no other effect."""
    name = name[:80].lower().replace("-", "_")
    for near in get_close_matches(name, list(known), n=5):
        if _could_mean(name, near):
            return f" Did you mean `{near}`?"
    return ""


def _could_mean(name: str, known: str) -> bool:
    sent, offered = ({word.lastgroup for word in _EFFECTS.finditer(each)} for each in (name, known))
    is_slip = bool(get_close_matches(name, [known], cutoff=0.88))
    if "eos" in known and "eos" not in name:  # It would act on another token than was meant.
        return is_slip
    if sent:
        return sent <= offered or not (offered or sent & {"ban", "omit"})
    # `dialects` is the opposite of `disabled_dialects`, but `disbled_dialects` is a slip.
    return "omit" not in offered or is_slip


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))
