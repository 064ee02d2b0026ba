"""From settings to a running service. Engines are imported only here, and only when chosen."""

import logging
import os
from importlib.util import find_spec

from pydantic import ValidationError

from completiond.core.errors import StartupError, first_line
from completiond.engines.base import Engine
from completiond.engines.vllm.arguments import prepare_environment
from completiond.service.metrics import Metrics
from completiond.service.model_files import ModelFiles, load_model_files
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
        files = load_model_files(settings)
        engine = _start_engine(settings, files, use_vllm=use_vllm)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise StartupError(f"Cannot load {settings.model}: {_gist(error)}") from error
    return Service(settings, files, engine, metrics)


def _start_engine(settings: Settings, files: ModelFiles, *, use_vllm: bool) -> Engine:
    options = settings.engine_options()
    if use_vllm:
        prepare_environment(options)
        from completiond.engines.vllm.engine import VllmEngine

        return VllmEngine(options, files.tokenizer)
    from completiond.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(options | {"revision": files.revision}, files.tokenizer)


def _gist(error: Exception) -> str:
    """vLLM checks its settings with pydantic, whose first line is only a count."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), *first["msg"].split()])
    return first_line(error)
