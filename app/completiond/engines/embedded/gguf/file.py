"""A GGUF file's header, checked, and the bytes of its tensors on demand."""

import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    ReaderField,
    TokenType,
)
from numpy.typing import NDArray

from completiond.core.errors import StartupError, first_line, shown
from completiond.engines.embedded.gguf.holes import has_a_hole

_AGAIN = "Download or copy it again."
_TOKEN_TYPES = "tokenizer.ggml.token_type"


class Entry(NamedTuple):
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order."""
    offset: int
    size: int


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(f"{path} is not a GGUF file: it does not start as one.")
        self.metadata: dict[str, Any] = {}
        self.arrays: dict[str, int] = {}
        """Where each list starts. They are read on demand, since a vocabulary takes much memory."""
        try:
            reader = _Reader(path)
            for name, field in reader.fields.items():
                if field.types[0] == GGUFValueType.ARRAY:
                    self.arrays[name] = field.offset + sum(part.nbytes for part in field.parts)
                else:
                    self.metadata[name] = field.contents()
        except (EOFError, struct.error):
            raise StartupError(f"{path} is cut short. {_AGAIN}") from None
        except (ValueError, LookupError, OverflowError, RecursionError) as error:
            raise StartupError(f"{path} cannot be read as GGUF: {first_line(error)}") from None
        if self.metadata.get("split.count", 1) not in (0, 1):
            raise StartupError(f"{path} is one part of a model. Use `llama-gguf-split --merge`.")
        self.tensors = reader.entries

    def read_array(self, name: str) -> list[Any]:
        return _array(np.memmap(self.path, mode="r").data, self.arrays[name])[0]

    def read(self, name: str) -> NDArray[np.uint8]:
        """A row of bytes for each row of the tensor. Nothing stays mapped."""
        _, shape, offset, size = self.tensors[name]
        data = np.fromfile(self.path, np.uint8, size, offset=offset).reshape(prod(shape[:-1]), -1)
        if self._has_a_hole(name, data):
            raise StartupError(
                f"{self.path} has zeros in place of the weights of {name}, as an unfinished "
                f"download does. {_AGAIN}"
            )
        return data

    def _has_a_hole(self, name: str, rows: NDArray[np.uint8]) -> bool:
        is_last = name == next(reversed(self.tensors))
        is_inert = name.endswith(("attn_output.weight", "ffn_down.weight")) and not rows.any()
        # A layer that was added to a model starts with such zeros, so that it changes nothing.
        if name.endswith(".bias") or (is_inert and not is_last):
            return False
        trained = np.ones(len(rows), np.bool_)
        if name in ("token_embd.weight", "output.weight") and _TOKEN_TYPES in self.arrays:
            types = self.read_array(_TOKEN_TYPES)[: len(rows)]
            trained[: len(types)] = [kind == TokenType.NORMAL for kind in types]
            trained[len(types) :] = False
        return has_a_hole(rows, trained, ends_file=is_last)


class _Reader(GGUFReader):
    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        """The package's own takes a cut file for a short array."""
        if self.byte_order != "I":
            raise ValueError("it was written for machines with the other byte order.")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Skip arrays, which take the package seconds."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        return _array(self.data.data, orig_offs)[1] - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Each must follow the one before, as in llama.cpp. The package takes any offset."""
        self.entries: dict[str, Entry] = {}
        start, expected = int(start_offs), 0
        for field in fields:
            *_, sizes, (raw_type,), (offset,) = (part.tolist() for part in field.parts)
            name, kind = shown(field.name), GGMLQuantizationType(raw_type)
            block, block_bytes = GGML_QUANT_SIZES[kind]
            if field.name in self.entries:
                raise ValueError(f"it has the tensor {name} twice.")
            if not sizes or not all(sizes) or sizes[0] % block:
                raise ValueError(f"the tensor {name} has a shape that {kind.name} cannot have.")
            if offset != expected:
                raise ValueError(f"the tensor {name} is at offset {offset}, and not at {expected}.")
            size = prod(sizes) // block * block_bytes
            if start + offset + size > len(self.data):
                raise EOFError
            self.entries[field.name] = Entry(kind, tuple(sizes[::-1]), start + offset, size)
            expected += size + -size % int(self.alignment)


def _array(data: memoryview, at: int) -> tuple[list[Any], int]:
    """The list that starts there, and where it ends."""
    raw_type, count = struct.unpack_from("<IQ", data, at)
    kind, at = GGUFValueType(raw_type), at + 12
    if count > len(data) - at:
        raise EOFError
    if scalar := GGUFReader.gguf_scalar_to_np.get(kind):
        if (end := at + count * np.dtype(scalar).itemsize) > len(data):
            raise EOFError
        return np.frombuffer(data[at:end], scalar).tolist(), end
    items: list[Any] = []
    for _ in range(count):
        if kind == GGUFValueType.ARRAY:
            inner, at = _array(data, at)
            items.append(inner)
        else:
            start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
            if at > len(data):
                raise EOFError
            items.append(str(data[start:at], "utf-8"))
    return items, at
