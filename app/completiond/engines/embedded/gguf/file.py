"""A GGUF file's header, checked, and the bytes of its tensors on demand."""

from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import NDArray

from completiond.core.errors import StartupError, first_line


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
        try:
            reader = _Reader(path)
            self.metadata: dict[str, Any] = {
                name: field.contents()
                for name, field in reader.fields.items()
                if field.types[0] != GGUFValueType.ARRAY
            }
        except EOFError:
            raise StartupError(f"{path} is cut short. Download or copy it again.") from None
        except (ValueError, LookupError, OverflowError, RecursionError) as error:
            raise StartupError(f"{path} cannot be read as GGUF: {first_line(error)}") from None
        if reader.byte_order != "I":
            raise StartupError(f"{path} was written for machines with the other byte order.")
        if self.metadata.get("split.count", 1) > 1:
            raise StartupError(f"{path} is one part of a model. Use `llama-gguf-split --merge`.")
        self.tensors = {
            each.name: Entry(
                each.tensor_type, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes
            )
            for each in reader.tensors
        }

    def read(self, name: str) -> NDArray[np.uint8]:
        """A row of bytes for each row of the tensor. Nothing stays mapped."""
        _, shape, offset, size = self.tensors[name]
        return np.fromfile(self.path, np.uint8, size, offset=offset).reshape(prod(shape[:-1]), -1)


class _Reader(GGUFReader):
    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        """The package's own takes a cut file for a short array."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if int(offset) + int(count) * kind.itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, kind, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Skip arrays, which take the package seconds. The tokenizer's are read elsewhere."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            for _ in range(count):
                end += self._get_field_parts(end, kind)[0]
        elif kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + int(self._get(end, np.uint64)[0])
        else:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]
