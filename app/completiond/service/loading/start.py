"""From settings to a running service. Engines are imported only here, and only when chosen."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from completiond.core.errors import StartupError
from completiond.engines.vllm.startup.environment import has_several_nodes, prepare_environment
from completiond.service.adapters.copies import Copies, read_config
from completiond.service.loading.failures import in_one_line
from completiond.service.loading.gguf_source import names_gguf
from completiond.service.loading.model_files import load_model_files
from completiond.service.loading.source import (
    ADAPTER_CONFIG,
    WEIGHTS_INDEX,
    Source,
    locate_adapter,
    locate_model,
)
from completiond.service.loading.vllm_options import adapter_options, adopt_arguments, vllm_options
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.service.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)
Join = Callable[[Metrics], Service]


class SharedEngine(Protocol):
    """An engine that one process starts for several request processes."""

    settings: Settings
    processes: int
    modules: Sequence[str]
    """What those processes will import."""

    def start(self) -> list[Join]:
        """Blocks while the model loads. Each process is sent one of the results, and calls it."""

    @property
    def pids(self) -> list[int]: ...

    @property
    def dead(self) -> bool: ...

    def close(self) -> None: ...


def load_service(settings: Settings, metrics: Metrics) -> Service:
    """Blocks while the model downloads and loads."""
    service = load_for_server(settings.model_copy(update={"api_server_count": 1}), metrics)
    assert isinstance(service, Service)
    return service


def load_for_server(settings: Settings, metrics: Metrics) -> Service | SharedEngine:
    is_gguf = names_gguf(settings.model)
    if is_gguf and settings.engine == "vllm":
        raise StartupError(f"{settings.model} names a GGUF file, which needs the embedded engine.")
    prefers_vllm = settings.engine == "auto" and not is_gguf and bool(find_spec("vllm"))
    use_vllm = settings.engine == "vllm" or prefers_vllm
    if (settings.api_server_count or 1) > 1 and (cause := _needs_one_process(settings, use_vllm)):
        raise StartupError(f"`api_server_count` must be 1 with {cause}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if use_vllm:
        _require_vllm()
    else:
        # torch reads this once. Keys and values go to fresh memory, and huge pages fault less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    log.info("Loading %s on the %s engine", settings.model, "vllm" if use_vllm else "embedded")
    with in_one_line(f"Cannot load {settings.model}"):
        start = _start_vllm if use_vllm else _start_embedded
        return start(*_locate(settings), metrics)


def run_worker(settings: Settings) -> None:
    """Be a further node of the vLLM engine that a server with the same settings starts."""
    _require_vllm()
    with in_one_line(f"The worker for {settings.model} failed"):
        settings, source = _locate(settings.model_copy(update={"chat_template": None}))
        _, options, _ = _prepare_vllm(settings, source, copy_adapters=False)
        from completiond.engines.vllm.startup.arguments import run_headless

        run_headless(options)


def _needs_one_process(settings: Settings, use_vllm: bool) -> str | None:
    """What keeps state that request processes do not share."""
    if not use_vllm:
        return "the embedded engine"
    return next(
        (f"`{name}`" for name in ("training", "adapter_dir") if getattr(settings, name)), None
    )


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


def _start_vllm(settings: Settings, source: Source, metrics: Metrics) -> Service | SharedEngine:
    settings, options, copies = _prepare_vllm(settings, source, copy_adapters=True)
    from completiond.engines.vllm.engine import VllmEngine
    from completiond.engines.vllm.startup.arguments import parse_arguments
    from completiond.engines.vllm.startup.configuration import configure, engine_config, local_ranks

    arguments = parse_arguments(options)
    processes = settings.api_server_count or local_ranks(arguments)
    processes = 1 if _needs_one_process(settings, use_vllm=True) else processes
    config = engine_config(arguments, processes)
    files = load_model_files(settings, source, config.model_config.try_get_generation_config())
    checkpoints = _checkpoints(settings, source)
    configuration = configure(arguments, config, files.tokenizer)
    if processes > 1:
        from completiond.service.loading.shared_vllm import SharedVllm

        return SharedVllm(settings, processes, configuration, files, copies)
    engine = VllmEngine(configuration, files.tokenizer, settings.stall_timeout)
    return Service(settings, files, engine, metrics, copies, checkpoints)


def _checkpoints(settings: Settings, source: Source) -> "Checkpoints | None":
    if not settings.weights_dir:
        return None
    from completiond.service.training.checkpoints import Checkpoints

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
    from completiond.engines.vllm.startup.arguments import parse_arguments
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
    return Service(settings, files(), engine, metrics, copies, checkpoints)
