"""Files of JSON lines, compressed or not, local or remote."""

import json
from pathlib import Path

import fsspec


def _open(url, mode):
    return fsspec.open(url, mode, compression="zstd" if url.endswith(".zstd") else "infer")


def write_rows(url, rows):
    with _open(str(url), "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_rows(url):
    with _open(str(url), "rt") as file:
        return list(map(json.loads, file))


def documents(name, count):
    return [{"id": f"{name}{n}", "text": f"Text {n} of {name}, é."} for n in range(count)]


def visible_files(folder):
    names = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(str(name) for name in names if not any(p.startswith(".") for p in name.parts))
