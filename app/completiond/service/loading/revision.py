"""What identifies a model's files: the hub's commit, or a digest of every byte."""

import os
import re
import secrets
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path

import orjson
from huggingface_hub import constants

from completiond.service.loading.source import WEIGHTS_INDEX, Source

_NEVER_LOADED = re.compile(
    r"""\..* | (readme|license|notice|use_policy).* | .*\.(md|pdf|png|jpe?g|gif|svg|log|out|ipynb)
    | (optimizer|scheduler|scaler|rng_state|training_args|trainer_state|events\.out)\b.*
    | rng_state_.* | .*_results\.json
    | .*\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite)
    | .*\.(txt|csv|tsv|jsonl|parquet|xlsx|gz|zst|progress|lock|tmp)""",
    re.VERBOSE | re.IGNORECASE,
)
"""Notes, a trainer's state, other programs' formats, and data or a job's output beside the model.
The tokenizer is identified apart, so its merges.txt is not missed."""
_WORTH_REMEMBERING = 2**24
_CLOCK_TICK_NS = 2 * 10**9
"""A file that is younger could change again and keep its change time."""
_readers = threading.Semaphore(8)


class Revision:
    """Making one starts the hashing, which then runs beside the load of the weights."""

    def __init__(self, source: Source) -> None:
        self._commit = "" if source.gguf else source.model.revision or ""
        self._files = [_HashedFile(path) for path in _files(source)]
        # A GGUF file's name says nothing, but in a folder the name decides what a file is.
        self._names = [] if source.gguf else [file.path.name for file in self._files]

    def result(self) -> str:
        """Call it after the load. Copies of a model agree, and any other byte gives another."""
        return " ".join([self._commit, *self._names, *(file.digest() for file in self._files)])

    def __getstate__(self) -> dict[str, object]:
        """A request process is sent the result, so that all of them name the same files."""
        return {"_commit": self.result(), "_names": [], "_files": []}


def _files(source: Source) -> list[Path]:
    if source.gguf:
        return [source.gguf.path]
    paths = {source.config}
    if source.model.is_folder:
        folder = Path(source.model.name)
        paths |= {path for path in folder.iterdir() if not _NEVER_LOADED.fullmatch(path.name)}
        with suppress(OSError, ValueError, LookupError):  # An index may name files in subfolders.
            index = orjson.loads((folder / WEIGHTS_INDEX).read_bytes())
            paths |= {folder / name for name in set(index["weight_map"].values())}
    return sorted(filter(Path.is_file, paths), key=lambda path: (path.name, path))


class _HashedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path)
        self._digest = Future[str]()
        # It is a daemon, so that a start which fails does not wait for it.
        threading.Thread(target=self._hash, name="completiond-hash", daemon=True).start()

    def digest(self) -> str:
        """A random one if the file has changed meanwhile, since nobody knows what was loaded."""
        digest = self._digest.result()
        return digest if _stamp(self.path) == self._stamp else secrets.token_hex()

    def _hash(self) -> None:
        try:
            with _readers:
                self._digest.set_result(_remembered_digest(self.path))
        except OSError:
            self._digest.set_result("unreadable")  # Then the engine cannot have loaded it either.


def _remembered_digest(path: Path) -> str:
    stamp, status = _stamp(path), path.stat()
    name = sha256(os.fsencode(path.resolve())).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "completiond", "digests", name)
    with suppress(OSError, ValueError):
        known = orjson.loads(note.read_bytes())
        if known["stamp"] == stamp:
            return str(known["sha256"])
    is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
    with path.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()
    if is_settled and status.st_size >= _WORTH_REMEMBERING:
        with suppress(OSError):  # With a read-only cache, each start hashes anew.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(orjson.dumps({"stamp": stamp, "sha256": digest}))
    return digest


def _stamp(path: Path) -> str:
    """No program can set the change time, so it shows an edit that restores all else."""
    try:
        status = path.stat()
    except OSError:
        return "gone"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
