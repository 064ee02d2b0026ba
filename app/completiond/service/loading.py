"""From settings to a running service. Engines are imported only here, and only when chosen."""

import logging
import os
from functools import cache
from importlib.util import find_spec

from pydantic import ValidationError

from completiond.core.errors import StartupError, first_line
from completiond.engines.base import Engine
from completiond.engines.vllm.arguments import prepare_environment
from completiond.service.metrics import Metrics
from completiond.service.model_files import ModelFiles, Source, load_model_files, locate_model
from completiond.service.service import Service
from completiond.settings import Settings

log = logging.getLogger(__name__)


def load_service(settings: Settings, metrics: Metrics) -> Service:
    """Blocks while the model downloads and loads."""
    has_vllm = find_spec("vllm") is not None
    if settings.engine == "vllm" and not has_vllm:
        raise StartupError('vLLM is not installed. Install completiond with the "vllm" extra.')
    use_vllm = has_vllm and settings.engine != "embedded"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not use_vllm:
        # torch reads this once. Keys and values go to fresh memory, and huge pages fault less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    log.info("Loading %s on the %s engine", settings.model, "vllm" if use_vllm else "embedded")
    try:
        start = _start_vllm if use_vllm else _start_embedded
        files, engine = start(settings, locate_model(settings))
    except StartupError:
        raise
    except Exception as error:  # The libraries that read model files raise all kinds.
        raise StartupError(f"Cannot load {settings.model}: {_gist(error)}") from error
    return Service(settings, files, engine, metrics)


def _start_vllm(settings: Settings, source: Source) -> tuple[ModelFiles, Engine]:
    files, options = load_model_files(settings, source), settings.engine_options()
    prepare_environment(options)
    from completiond.engines.vllm.engine import VllmEngine

    return files, VllmEngine(options, files.tokenizer)


def _start_embedded(settings: Settings, source: Source) -> tuple[ModelFiles, Engine]:
    from completiond.engines.embedded.engine import EmbeddedEngine

    files = cache(lambda: load_model_files(settings, source))
    if not any(source.config.parent.glob("*.safetensors")):
        files()  # If it is to be refused, then before a download.
    options = settings.engine_options() | {"revision": source.commit}
    engine = EmbeddedEngine(options, lambda: files().tokenizer)
    return files(), engine


def _gist(error: Exception) -> str:
    if isinstance(error, ValidationError):  # From vLLM's settings. Its first line is only a count.
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    line = first_line(error)
    return " ".join(str(error).split())[:400] if line.endswith(":") else line
