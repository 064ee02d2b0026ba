"""The replies of a finished run, put back in the order of their requests outside memory."""

import sqlite3
from typing import Any

import orjson

from completiond.batch.files.output import Output


class Replies:
    """Close it to delete the database."""

    def __init__(self, output: Output) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE replies (number INTEGER PRIMARY KEY, line)")
        self._database.executemany("REPLACE INTO replies VALUES (?, ?)", output.numbered())

    def __getitem__(self, number: int) -> Any:
        """The output line of this request."""
        query = "SELECT line FROM replies WHERE number = ?"
        return orjson.loads(self._database.execute(query, [number]).fetchone()[0])

    def example(self) -> Any:
        """The body of the first that is no error, or None."""
        texts = self._database.execute("SELECT line FROM replies ORDER BY number")
        lines = (orjson.loads(text) for (text,) in texts)
        return next((line["response"]["body"] for line in lines if not line["error"]), None)

    def close(self) -> None:
        self._database.close()
