"""A file or folder that is local or at an fsspec URL. A file's ending names its compression."""

import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, cast

import fsspec
from fsspec.compression import compr, register_compression

from completiond.core.errors import as_startup_error, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Older releases of fsspec use a library that takes a truncated file for a whole one.
register_compression("zstd", zstd.ZstdFile, "zst", force=True)
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def _cause(error: Exception) -> str:
    """Each file system and each format's library has errors of its own."""
    cause = "No such file or directory" if isinstance(error, FileNotFoundError) else None
    cause = cause or getattr(error, "strerror", None) or first_line(error)
    return f"{cause.rstrip('.')}."


in_one_line = partial(as_startup_error, _cause)


@dataclass(frozen=True)
class File:
    system: Any
    path: str
    """Absolute, within its file system."""
    label: str = field(compare=False)
    """As the user would write it."""

    @classmethod
    def at(cls, url: str | Path) -> Self:
        if "://" not in (url := str(url)):
            url = os.path.expanduser(url)  # noqa: PTH111 (A shell leaves the ~ of a quoted glob.)
            return cls(fsspec.filesystem("file"), Path(os.path.abspath(url)).as_posix(), url)  # noqa: PTH100
        with in_one_line(f"Cannot open {url}"):
            return cls(*fsspec.url_to_fs(url), url)  # type: ignore[call-arg]

    def __str__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> Self:
        path, label = (f"{each.rstrip('/')}/{name}" for each in (self.path, self.label))
        return replace(self, path=path, label=label)

    @property
    def local(self) -> Path | None:
        if "file" not in self.system.protocol:
            return None
        return Path(self.path if "://" in self.label else self.label)

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())

    @property
    def ending(self) -> str:
        """That of its format. By custom, a compressed .json file has an object on each line."""
        name = PurePosixPath(self.path.lower())
        if not self.compression:
            return name.suffix
        return ".jsonl" if (inner := name.with_suffix("").suffix) == ".json" else inner

    def exists(self) -> bool:
        with in_one_line(f"Cannot read {self}"):
            return bool(self.system.exists(self.path))

    def is_folder(self) -> bool:
        with in_one_line(f"Cannot read {self}"):
            return bool(self.system.isdir(self.path))

    def is_same(self, other: "File") -> bool:
        if (one := self.local) and (two := other.local) and one.exists() and two.exists():
            return one.samefile(two)
        return self == other

    def progress(self) -> Path:
        """Where replies go until this output is whole. A remote file cannot be appended to."""
        if self.local:
            return Path(f"{self.local}.progress")
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "completiond")
        with in_one_line(f"Cannot write {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        place = sha256(self.system.unstrip_protocol(self.path).encode()).hexdigest()[:16]
        return folder / f"{place}.progress"

    def make_parents(self) -> None:
        with in_one_line(f"Cannot write {self}"):
            # An object store would make the bucket too, whose name is more likely mistyped.
            if not self.system.exists(self.path.partition("/")[0] or "/"):
                raise FileNotFoundError
            self.system.makedirs(self.path.rpartition("/")[0], exist_ok=True)

    @contextmanager
    def reading(self) -> Iterator[io.BufferedReader]:
        with ExitStack() as files:
            # fsspec seeks in a local file as it opens it, which a pipe does not allow.
            opened = self.local.open("rb") if self.local else self.system.open(self.path)
            file: Any = files.enter_context(opened)
            if self.compression:
                file = files.enter_context(compr[self.compression](file, mode="rb"))
            yield file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The file gets its name only once it is whole."""
        with _whole(self.local) if self.local else self._committed() as file:
            if self.compression:
                with compr[self.compression](file, mode="wb") as compressed:
                    yield compressed
            else:
                yield file

    @contextmanager
    def _committed(self) -> Iterator[BinaryIO]:
        file = self.system.open(self.path, "wb", autocommit=False)
        try:
            with file:
                yield cast(BinaryIO, file)
        except BaseException:
            with suppress(Exception):
                file.discard()
            raise
        file.commit()


@contextmanager
def _whole(path: Path) -> Iterator[BinaryIO]:
    """fsspec's own way writes in the temporary folder, from where a move may be a slow copy."""
    real = path.resolve()
    partial = real.with_name(f".{real.name}.partial")
    try:
        with partial.open("wb") as file:
            if real.exists():
                shutil.copymode(real, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)
