"""The output folder of a corpus, with a hidden record of how each finished file was made.

A record is written just before its output gets its name. Records keep two models or two questions
out of one folder, and let a resumed run sum up the whole input.
"""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import orjson

from completiond.batch.files.corpus import Member
from completiond.batch.files.paths import File, in_one_line
from completiond.batch.table_job import Result
from completiond.batch.tables.files import ENDINGS
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError

_HIDDEN = ".progress"
_VERSION = 1
_READ_TOGETHER = 256


class Folder:
    def __init__(self, place: File, members: Mapping[str, Member], question: object) -> None:
        """`question` is whatever decides the added columns, beside the input and the model."""
        self.place, self._members = place, members
        self._question = sha256(orjson.dumps(question)).hexdigest()[:12]
        if place.exists() and not place.is_folder():
            raise StartupError(f"For several files -o names a folder, but {place} is a file.")
        if place.ending in ENDINGS and not (place.label.endswith("/") or place.exists()):
            raise StartupError(f"For several files -o names a folder. If {place} is one, add a /.")
        if any((place / name).is_same(member.file) for name, member in members.items()):
            raise StartupError("The output should be another folder than the input.")
        with in_one_line(f"Cannot read {place}"):
            self._there = set(place.system.find(place.path))
        self._record("any").make_parents()

    def has_output(self, name: str) -> bool:
        return (self.place / name).path in self._there

    def records(self) -> Iterator[tuple[str, Result | str]]:
        """For each output that is there: how it was made, or else why it is in doubt."""
        names = list(filter(self.has_output, self._members))
        for at in range(0, len(names), _READ_TOGETHER):
            paths = {name: self._record(name).path for name in names[at : at + _READ_TOGETHER]}
            with in_one_line(f"Cannot read the records in {self.place / _HIDDEN}"):
                kept = [path for path in paths.values() if path in self._there]
                system = self.place.system
                # Given a list, an object store fetches the files concurrently.
                texts = dict(zip(kept, system.cat_ranges(kept, None, None), strict=True))
                results = [
                    self._result(name, orjson.loads(texts.get(path, b"null")))
                    for name, path in paths.items()
                ]
            yield from zip(paths, results, strict=True)

    def progress(self, name: str) -> Path:
        """It also makes the folders that this output needs."""
        (self.place / name).make_parents()
        self._record(name).make_parents()
        return (self.place / _HIDDEN / name).progress()

    def keep(self, name: str, result: Result) -> None:
        record = {"version": _VERSION, "question": self._question, "model": result.model}
        record |= {"input_bytes": self._members[name].size, "may_mend": result.may_mend}
        with self._record(name).writing() as file:
            file.write(orjson.dumps(record | vars(result.tally)))

    def _record(self, name: str) -> File:
        return self.place / _HIDDEN / f"{name}.done"

    def _result(self, name: str, record: Any) -> Result | str:
        output = self.place / name
        if record is None:
            return f"{output} is there, with no record of how it was made. Delete it to do it anew."
        if (record["version"], record["question"]) != (_VERSION, self._question):
            raise StartupError(
                f"{output} was made by another command, or with other flags. Delete the folder, or "
                "choose another."
            )
        if record["input_bytes"] != (member := self._members[name]).size:
            return f"{member.file} has changed since {output} was made. Delete that to do it anew."
        return Result(Tally(record["sums"], record["leaders"]), record["model"], record["may_mend"])
