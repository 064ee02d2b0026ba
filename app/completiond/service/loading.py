"""From settings to a running service. Engines are imported only here, and only when chosen."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError

from completiond.core.errors import StartupError, first_line
from completiond.engines.base import Engine
from completiond.engines.vllm.environment import prepare_environment
from completiond.service.metrics import Metrics
from completiond.service.model_files import ModelFiles, load_model_files
from completiond.service.service import Service
from completiond.service.source import locate_model
from completiond.settings import Settings

log = logging.getLogger(__name__)


def load_service(settings: Settings, metrics: Metrics) -> Service:
    """Blocks while the model downloads and loads."""
    use_vllm = settings.engine == "vllm" or (settings.engine == "auto" and bool(find_spec("vllm")))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not use_vllm:
        # torch reads this once. Keys and values go to fresh memory, and huge pages fault less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    log.info("Loading %s on the %s engine", settings.model, "vllm" if use_vllm else "embedded")
    try:
        start = _start_vllm if use_vllm else _start_embedded
        files, engine = start(settings)
    except StartupError:
        raise
    except Exception as error:  # The libraries that read model files raise all kinds.
        raise StartupError(f"Cannot load {settings.model}: {_gist(error)}") from error
    if settings.deterministic and not use_vllm and not engine.info.deterministic:
        engine.close()
        raise StartupError(
            f"`deterministic` is set, but the embedded engine cannot run {settings.model} "
            "deterministically on this device. The log says why."
        )
    return Service(settings, files, engine, metrics)


def _start_vllm(settings: Settings) -> tuple[ModelFiles, Engine]:
    options, source = _prepare_vllm(settings), locate_model(settings)
    from completiond.engines.vllm.arguments import parse_arguments
    from completiond.engines.vllm.engine import VllmEngine, engine_config

    arguments = parse_arguments(options)
    config = engine_config(arguments)
    files = load_model_files(settings, source, config.model_config.try_get_generation_config())
    return files, VllmEngine(arguments, config, files.tokenizer, settings.stall_timeout)


def run_worker(settings: Settings) -> None:
    """Be a further node of the vLLM engine that a server with the same settings starts."""
    options = _prepare_vllm(settings)
    from completiond.engines.vllm.arguments import run_headless

    run_headless(options)


def _prepare_vllm(settings: Settings) -> dict[str, Any]:
    if find_spec("vllm") is None:
        raise StartupError('vLLM is not installed. Install completiond with the "vllm" extra.')
    options = settings.engine_options()
    prepare_environment(options, seeded=settings.draw_seeds, deterministic=settings.deterministic)
    return options


def _start_embedded(settings: Settings) -> tuple[ModelFiles, Engine]:
    source = locate_model(settings)
    if source.config.name != "config.json":
        raise StartupError(f"{settings.model} has only params.json, which needs the vllm engine.")
    from completiond.engines.embedded.engine import EmbeddedEngine

    files = cache(lambda: load_model_files(settings, source))
    if not any(source.config.parent.glob("*.safetensors")):
        files()  # If it is to be refused, then before a download.
    options = settings.engine_options() | {"revision": source.model.revision}
    engine = EmbeddedEngine(options, lambda: files().tokenizer)
    return files(), engine


def _gist(error: Exception) -> str:
    if isinstance(error, ValidationError):  # From vLLM's settings. Its first line is only a count.
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    line = first_line(error)
    return " ".join(str(error).split())[:400] if line.endswith(":") else line
