"""From settings to a running service. Engines are imported only here, and only when chosen."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from completiond.core.errors import StartupError, first_line
from completiond.engines.vllm.environment import has_several_nodes, prepare_environment
from completiond.service.adapters.copies import Copies, read_config
from completiond.service.gguf_source import names_gguf
from completiond.service.metrics import Metrics
from completiond.service.model_files import load_model_files
from completiond.service.service import Service
from completiond.service.source import (
    ADAPTER_CONFIG,
    WEIGHTS_INDEX,
    Source,
    locate_adapter,
    locate_model,
)
from completiond.service.vllm_options import adapter_options, adopt_arguments, vllm_options
from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.service.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def load_service(settings: Settings, metrics: Metrics) -> Service:
    """Blocks while the model downloads and loads."""
    is_gguf = names_gguf(settings.model)
    if is_gguf and settings.engine == "vllm":
        raise StartupError(f"{settings.model} names a GGUF file, which needs the embedded engine.")
    prefers_vllm = settings.engine == "auto" and not is_gguf and bool(find_spec("vllm"))
    use_vllm = settings.engine == "vllm" or prefers_vllm
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if use_vllm:
        _require_vllm()
    else:
        # torch reads this once. Keys and values go to fresh memory, and huge pages fault less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    log.info("Loading %s on the %s engine", settings.model, "vllm" if use_vllm else "embedded")
    with _in_one_line(f"Cannot load {settings.model}"):
        start = _start_vllm if use_vllm else _start_embedded
        return start(*_locate(settings), metrics)


def run_worker(settings: Settings) -> None:
    """Be a further node of the vLLM engine that a server with the same settings starts."""
    _require_vllm()
    with _in_one_line(f"The worker for {settings.model} failed"):
        settings, source = _locate(settings.model_copy(update={"chat_template": None}))
        _, options, _ = _prepare_vllm(settings, source, copy_adapters=False)
        from completiond.engines.vllm.arguments import run_headless

        run_headless(options)


def _locate(settings: Settings) -> tuple[Settings, Source]:
    """If `model` is an adapter, these are settings for its base, with it as the served name."""
    source = locate_model(settings)
    if source.config.name != ADAPTER_CONFIG:
        return settings, source
    if not (config := read_config(source.config.parent)).base_model_name_or_path:
        raise StartupError(f"The adapter {settings.model} does not name its base model.")
    name, arguments = settings.served_name or settings.model, dict(settings.engine_args)
    place = str(locate_adapter(source.model)) if arguments.pop("revision", None) else settings.model
    update = {
        "model": config.base_model_name_or_path,
        "engine_args": arguments | ({"revision": config.revision} if config.revision else {}),
        "served_name": name,
        "aliases": settings.aliases + [settings.model] * (name != settings.model),
        "adapters": settings.adapters | {name: place},
    }
    source = locate_model(on_base := settings.model_copy(update=update))
    if source.config.name == ADAPTER_CONFIG:
        raise StartupError(f"The base of {settings.model}, {on_base.model}, is an adapter too.")
    return on_base, source


def _start_vllm(settings: Settings, source: Source, metrics: Metrics) -> Service:
    settings, options, copies = _prepare_vllm(settings, source, copy_adapters=True)
    from completiond.engines.vllm.arguments import parse_arguments
    from completiond.engines.vllm.engine import VllmEngine, engine_config

    arguments = parse_arguments(options)
    config = engine_config(arguments)
    files = load_model_files(settings, source, config.model_config.try_get_generation_config())
    checkpoints = _checkpoints(settings, source)
    engine = VllmEngine(arguments, config, files.tokenizer, settings.stall_timeout)
    return Service(settings, files, engine, metrics, copies, checkpoints)


def _checkpoints(settings: Settings, source: Source) -> "Checkpoints | None":
    if not settings.weights_dir:
        return None
    from completiond.service.checkpoints import Checkpoints

    return Checkpoints(settings, source)


def _require_vllm() -> None:
    if find_spec("vllm") is None:
        raise StartupError('vLLM is not installed. Install completiond with the "vllm" extra.')


def _prepare_vllm(
    settings: Settings, source: Source, *, copy_adapters: bool
) -> tuple[Settings, dict[str, Any], Copies | None]:
    """The settings with what engine arguments add to them, vLLM's options, and the adapters."""
    if source.model.find(ADAPTER_CONFIG) and not source.model.find(WEIGHTS_INDEX):
        raise StartupError(
            f"{settings.model} has an adapter's files beside its weights, and vLLM would read both "
            "as one model. Serve a folder without the `adapter_*` files."
        )
    options = vllm_options(settings)
    prepare_environment(options, seeded=settings.draw_seeds, deterministic=settings.deterministic)
    from completiond.engines.vllm.compat.repair import check_release

    check_release()
    from completiond.engines.vllm.adapters import must_stay_resident
    from completiond.engines.vllm.arguments import parse_arguments
    from completiond.service.adapters.layers import read_layers

    arguments = parse_arguments(options)
    settings = adopt_arguments(settings, arguments)
    if not settings.uses_adapters:
        return settings, options, None
    layers = read_layers(settings, source, whole=True)
    copies = Copies(settings, source, layers) if copy_adapters else None
    # All nodes must give vLLM the same options, and only the first needs the adapters' files.
    if copies and not (settings.adapter_dir or has_several_nodes(options)):
        names, rank = copies.configured_needs()
    else:
        names, rank = set(layers.shapes), settings.max_adapter_rank
    resident = must_stay_resident(arguments)
    return settings, options | adapter_options(settings, names, rank, resident=resident), copies


def _start_embedded(settings: Settings, source: Source, metrics: Metrics) -> Service:
    if source.config.name != "config.json":
        raise StartupError(f"{settings.model} has only params.json, which needs the vllm engine.")
    from completiond.engines.embedded.engine import EmbeddedEngine
    from completiond.service.adapters.layers import read_layers

    files = cache(lambda: load_model_files(settings, source))
    if not any(source.config.parent.glob("*.safetensors")):
        files()  # If it is to be refused, then before a download.
    copies = None
    if settings.uses_adapters:
        copies = Copies(settings, source, read_layers(settings, source, whole=False))
    options = settings.engine_options() | {"revision": source.model.revision}
    checkpoints = _checkpoints(settings, source)
    gguf = (source.gguf, source.config.parent) if source.gguf else None
    engine = EmbeddedEngine(options, lambda: files().tokenizer, gguf)
    if settings.deterministic and not engine.info.deterministic:
        engine.close()
        raise StartupError(
            f"`deterministic` is set, but the embedded engine cannot run {settings.model} "
            "deterministically on this device. The log says why."
        )
    return Service(settings, files(), engine, metrics, copies, checkpoints)


@contextmanager
def _in_one_line(what: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The libraries that read model files raise all kinds.
        raise StartupError(f"{what}: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    if isinstance(error, ValidationError):  # From vLLM's settings. Its first line is only a count.
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    line = first_line(error)
    return " ".join(str(error).split())[:400] if line.endswith(":") else line
