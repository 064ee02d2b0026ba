"""Read a group of a header's keys so that none is passed over unless it is known not to matter."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError

from completiond.core.errors import StartupError, shown
from completiond.engines.embedded.gguf.file import GgufFile

UNKNOWN = "That key may change the results, and is not served"
_REQUIRED = object()


class Keys:
    """Those that start with `prefix` and a dot. The methods take the rest of a key's name."""

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self.file, self._prefix = file, f"{prefix}."
        names = (name for name in [*file.metadata, *file.arrays] if name.startswith(self._prefix))
        self._names = {name.removeprefix(self._prefix) for name in names}
        self._unread = set(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """`kind` is a type that pydantic can check."""
        file, key = self.file, self._prefix + name
        if name not in self:
            if default is _REQUIRED:
                raise StartupError(f"{file.path} has no {key}, which a model needs.")
            return default
        self._unread.discard(name)
        value = file.read_array(key) if key in file.arrays else file.metadata[key]
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise self.refusal(name, error.errors()[0]["msg"].replace("Input", "It")) from None

    def expect(self, name: str, served: object, advice: str) -> None:
        """The key may be absent, or have the one value that is served."""
        if self.read(name, Any, served) != served:
            raise self.refusal(name, f"Only {served} is served. {advice}")

    def skip(self, *patterns: str) -> None:
        self._unread = {n for n in self._unread if not any(fnmatchcase(n, p) for p in patterns)}

    def refuse_unread(self, advice: str) -> None:
        if self._unread:
            raise self.refusal(min(self._unread), f"{UNKNOWN}. {advice}")

    def refusal(self, name: str, reason: str) -> StartupError:
        key = self._prefix + name
        value = shown(self.file.metadata[key]) if key in self.file.metadata else "a list"
        return StartupError(f"{self.file.path} has {value} for {shown(key)}. {reason}.")
