"""Whatever goes wrong in a load, as one line for the operator."""

from functools import partial

from pydantic import ValidationError

from completiond.core.errors import as_startup_error, first_line


def _gist(error: Exception) -> str:
    if isinstance(error, ValidationError):  # From vLLM's settings. Its first line is only a count.
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    line = first_line(error)
    return " ".join(str(error).split())[:400] if line.endswith(":") else line


in_one_line = partial(as_startup_error, _gist)
