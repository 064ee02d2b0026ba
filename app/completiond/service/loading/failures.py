"""Whatever goes wrong in a load, as one line for the operator."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from completiond.core.errors import StartupError, first_line


@contextmanager
def in_one_line(what: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The libraries that read model files raise all kinds.
        raise StartupError(f"{what}: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    if isinstance(error, ValidationError):  # From vLLM's settings. Its first line is only a count.
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    line = first_line(error)
    return " ".join(str(error).split())[:400] if line.endswith(":") else line
