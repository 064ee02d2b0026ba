"""`system_fingerprint`. Everything counts towards it, unless it is known to change no result."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from completiond.engines.base import EngineInfo
from completiond.service.loading.model_files import ModelFiles
from completiond.settings import Settings

_IDENTIFIED_BY_CONTENT = (
    "model|revision|tokenizer|tokenizer_revision|hf_config_path|chat_template|adapters"
    "|engine|engine_args|dtype|max_model_len|device"
)
"""What these name is among the files or in the engine's own report, wherever it came from."""
_HARMLESS_SETTINGS = re.compile(
    _IDENTIFIED_BY_CONTENT
    + r"""|served_name|aliases|host|port|root_path|ssl_.*|api_.*|allow_anonymous|cors_origins
    |disabled_dialects|trust_request_chat_template|strict|log_.*|.*_metrics|.*_dir|.*_timeout
    |shutdown_grace|max_.*|runpod_.*|score_cache_mib""",
    re.VERBOSE,
)
"""Names, access and limits decide whether a request is answered, and not what the answer is."""
_HARMLESS_ARGUMENTS = re.compile(
    _IDENTIFIED_BY_CONTENT
    + r"""|served_model_name|hf_token|download_dir|use_tqdm_on_load|.*_log_.*|otlp_.*|kv_events_.*
    |gpu_memory_utilization|kv_cache_(mib|memory_bytes)|num_gpu_blocks_override|draft_tokens
    |max_(num_seqs|num_batched_tokens|logprobs|loras|cpu_loras|lora_rank)
    |master_.*|node_rank|data_parallel_(size.*|address|rpc_port|rank|start_rank)""",
    re.VERBOSE,
)
"""These place the engine, or size its memory and its batches, which vary in any case."""
_HARMLESS_VARIABLES = re.compile(
    r"""(?!VLLM_).*|.*_(LOGGING|LOG|USAGE|TIMEOUT|SERVICE|PORT|HOST|IP|DIR|ROOT|PATH)(_.*)?
    |VLLM_(API_KEY|DO_NOT_TRACK|WORKER_MULTIPROC_METHOD|CPU_KVCACHE_SPACE|DP_.*|DIST_IDENT)
    |.*_SHM_BUFFER_NAME""",
    re.VERBOSE,
)
"""vLLM's other variables may choose its kernels."""
_LIBRARIES = ("llguidance", "numpy", "tokenizers", "torch", "transformers")


def model_fingerprint(settings: Settings, files: ModelFiles, engine: EngineInfo) -> str:
    given = settings.model_dump(mode="json", exclude_defaults=True)
    variables = os.environ if engine.limits.name == "vllm" else dict[str, str]()
    return fingerprint(
        *(files.revision.result(), files.tokenizer_digest),
        *(engine.build, engine.device, str(engine.limits.window)),
        _without(_HARMLESS_SETTINGS, given),
        _without(_HARMLESS_ARGUMENTS, settings.engine_args),
        _without(_HARMLESS_VARIABLES, variables),
        _our_code(),
    )


def fingerprint(*parts: str) -> str:
    return "fp_" + sha256(" ".join(parts).encode(errors="replace")).hexdigest()[:12]


def _without(harmless: re.Pattern[str], values: Mapping[str, Any]) -> str:
    kept = {name: value for name, value in values.items() if not harmless.fullmatch(name)}
    return json.dumps(kept, sort_keys=True, default=str)


@cache
def _our_code() -> str:
    """Any change to these may change a result, whether or not it comes with a new version."""
    root, digest = Path(__file__).parents[2], sha256()
    for package in ("core", "dialects", "engines", "service"):
        for path in sorted(root.glob(f"{package}/**/*.py")):
            digest.update(path.read_bytes())
    return " ".join([digest.hexdigest(), *map(version, _LIBRARIES)])
