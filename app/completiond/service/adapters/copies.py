"""Checked, private copies of adapters, which nothing that happens to the originals can change."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError

from completiond.core.errors import CompletionError, StartupError, shown
from completiond.engines.base import Adapter, bad_adapter
from completiond.service.adapters.config import LoraConfig
from completiond.service.adapters.scratch import Scratch
from completiond.service.adapters.tokenizer import base_settings, own_settings
from completiond.service.loading.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TOKENIZER_FILES,
    Repo,
    Source,
    is_lfs_pointer,
    locate_adapter,
)
from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.service.adapters.layers import Layers

_TEXT_BYTES = 2**20
"""For the config, and for the header of the weights' file."""


class Lent(NamedTuple):
    """What a request process has of its supervisor's `Copies`."""

    configured: dict[str, Adapter]


class Copies:
    """Everything here blocks. Making one checks and copies the adapters that the settings name."""

    def __init__(self, settings: Settings, source: Source, layers: "Layers") -> None:
        if settings.adapter_dir and not settings.adapter_dir.expanduser().is_dir():
            raise StartupError(f"`adapter_dir` names no folder: create {settings.adapter_dir}.")
        if taken := settings.adapters.keys() & {settings.model, *settings.aliases}:
            raise StartupError(f"The adapter {min(taken)} has a name of the served model.")
        if len(settings.adapters) > settings.max_adapters:
            raise StartupError(f"`adapters` has more than `max_adapters`, {settings.max_adapters}.")
        self._settings = settings
        self._bases = [settings.model, settings.served_name or "", *settings.aliases]
        if source.model.is_folder:
            self._bases.append(str(Path(settings.model).resolve()))
        self._source, self._layers = source, layers
        lora = settings.max_adapter_rank * layers.numbers_per_rank
        self._max_bytes = 4 * (lora + sum(layers.embeddings.values())) + _TEXT_BYTES
        self._base_settings = base_settings(source)
        self._root = Scratch()
        self.configured: dict[str, Adapter] = {}
        for name, place in settings.adapters.items():
            folder = locate_adapter(Repo(place, token=source.model.token))
            try:
                self.configured[name] = self._copy(folder, None)
            except CompletionError as error:
                self.close()
                raise StartupError(f"Cannot load {place}. {error.message}") from None

    def configured_needs(self) -> tuple[set[str], int]:
        """The layers that the settings' adapters change, and their highest rank."""
        adapters = self.configured.values()
        layers = {layer for adapter in adapters for layer in adapter.layers}
        return layers, max(read_config(adapter.folder).r for adapter in adapters)

    def add(self, path: str) -> Adapter:
        """Of the adapter at a client's path, which may be relative to `adapter_dir`."""
        assert self._settings.adapter_dir
        root = self._settings.adapter_dir.expanduser().resolve()
        return self._copy(root / path, root)

    def remove(self, adapter: Adapter) -> None:
        shutil.rmtree(adapter.folder, ignore_errors=True)

    def close(self) -> None:
        self._root.close()

    def _copy(self, folder: Path, within: Path | None) -> Adapter:
        from completiond.service.adapters.weights import rewrite

        config = read_config(folder, within)
        config.check_base(self._bases)
        most = self._settings.max_adapter_rank
        if (rank := max([config.r, *config.rank_pattern.values()])) > most:
            raise bad_adapter(f"has rank {rank}, and the setting `max_adapter_rank` is {most}.")
        try:
            with TemporaryDirectory(dir=self._root.path) as scratch:
                # The library maps its file into memory, so a trainer that then overwrote the
                # original would crash this process.
                original, made = Path(scratch, "original"), Path(mkdtemp(dir=scratch))
                original.write_bytes(_read(folder / ADAPTER_WEIGHTS, within, self._max_bytes))
                layers = rewrite(original, config, self._source, self._layers, made)
                with (made / ADAPTER_WEIGHTS).open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                if not (kept := Path(self._root.path, digest)).exists():
                    made.rename(kept)
        except (OSError, SafetensorError) as error:
            message = f"The adapter could not be copied into {self._root.path}: {error}"
            raise CompletionError(message, status=500) from None
        return Adapter(digest, kept, layers, self._unused(folder, within))

    def _unused(self, folder: Path, within: Path | None) -> list[str]:
        files = {}
        for name in TOKENIZER_FILES:
            with suppress(CompletionError):
                files[name] = _read(folder / name, within, 4 * _TEXT_BYTES)
        own = own_settings(files)
        return [name for name, value in own.items() if value != self._base_settings.get(name)]


def read_config(folder: Path, within: Path | None = None) -> LoraConfig:
    return LoraConfig.read(_read(folder / ADAPTER_CONFIG, within, _TEXT_BYTES))


def _read(path: Path, within: Path | None, limit: int) -> bytes:
    try:
        # This comes first, so that no reply tells what lies outside.
        real = Path(os.path.realpath(path))
        if within and not real.is_relative_to(within):
            raise bad_adapter("should be inside `adapter_dir`, and so should all that it links to.")
        if not real.is_file():
            raise bad_adapter(f"has no {path.name} in {shown(str(path.parent), 400)}.")
        if (size := real.stat().st_size) > limit:
            raise bad_adapter(
                f"has {size} bytes in {path.name}, where plain LoRA on this model, within "
                f"`max_adapter_rank`, needs at most {limit}."
            )
        with real.open("rb") as file:
            data = file.read(size)
        if is_lfs_pointer(data):
            raise bad_adapter(f"has only a Git LFS pointer as {path.name}. Run `git lfs pull`.")
        return data
    except (OSError, ValueError) as error:
        raise bad_adapter(f"cannot be read: {getattr(error, 'strerror', error)}.") from None
