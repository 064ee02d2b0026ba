"""The tables that a command's arguments name: files, folders and globs."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from glob import escape, has_magic
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from completiond.batch.files.paths import File, in_one_line
from completiond.batch.tables.files import ENDINGS
from completiond.batch.tables.table import tell
from completiond.core.errors import StartupError

_OF_A_MODEL = ("config.json", "params.json", "adapter_config.json")


class Member(NamedTuple):
    file: File
    size: int | None


def is_one_file(argument: str) -> bool:
    file = File.at(argument)
    return not file.is_folder() and (not has_magic(argument) or file.exists())


def names_a_model(argument: str) -> bool:
    """For the last of several arguments, which may as well be an input."""
    if "://" in argument or has_magic(argument):
        return False
    if (path := Path(argument)).is_dir():
        return any((path / name).exists() for name in _OF_A_MODEL)
    file = File.at(argument)
    return not file.compression and file.ending not in (*ENDINGS, ".json")


def list_corpus(arguments: Sequence[str], output: File | None) -> dict[str, Member]:
    """By each one's path below the deepest folder that all arguments have in common."""
    found: dict[str, Member] = {}
    bases, others = [], []
    for argument in arguments:
        given = File.at(argument)
        with in_one_line(f"Cannot read {argument}"):
            if is_one_file(argument):
                base, members = _up(given, 1), [Member(given, given.system.size(given.path))]
            else:
                base, listed = _expand(given)
                members = [each for each in listed if not _is_within(each.file, output, base)]
                others += [each.file for each in members if each.file.ending not in ENDINGS]
                members = [each for each in members if each.file.ending in ENDINGS]
        if not members:
            raise StartupError(f"{argument} has no file that ends in {', '.join(ENDINGS)}.")
        bases.append(base)
        found |= {each.file.path: each for each in members}
    if len({id(base.system) for base in bases}) > 1:
        raise StartupError("The inputs should all be local, or all be in one kind of storage.")
    if others:
        tell(f"Passing over {len(others)} files that are no tables, such as {others[0]}.")
    common = posixpath.commonpath([base.path for base in bases])
    return {path.removeprefix(common).lstrip("/"): found[path] for path in sorted(found)}


def _expand(given: File) -> tuple[File, Iterator[Member]]:
    """The folder that a folder or glob is within, and its files that are not hidden."""
    system, base = given.system, given
    if given.is_folder():
        entries = system.find(given.path, detail=True)
    else:
        parts = given.label.rstrip("/").split("/")
        base = _up(given, len(parts) - len(list(takewhile(lambda p: not has_magic(p), parts))))
        # The working folder's own name may have brackets.
        entries = system.glob(escape(base.path) + given.path.removeprefix(base.path), detail=True)
        for path in [path for path, entry in entries.items() if entry["type"] == "directory"]:
            entries |= system.find(path, detail=True)
    names = {path.removeprefix(base.path).lstrip("/"): entry for path, entry in entries.items()}
    # As in Arrow and Spark, these two characters mark what is not data.
    return base, (
        Member(base / name, entry.get("size"))
        for name, entry in names.items()
        if entry["type"] != "directory"
        and not any(part.startswith((".", "_")) for part in name.split("/"))
    )


def _up(file: File, levels: int) -> File:
    path, label = file.path, file.label.rstrip("/")
    for _ in range(levels):
        path, label = posixpath.dirname(path), posixpath.dirname(label)
    return replace(file, path=path, label=label or ".")


def _is_within(file: File, output: File | None, base: File) -> bool:
    """Whether it is in an output folder that lies inside the input's."""
    if output is None or output.system is not file.system:
        return False
    return file.path.startswith(f"{output.path}/") and len(output.path) > len(base.path)
