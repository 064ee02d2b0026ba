"""Engine arguments, checked by vLLM's own parser, and the environment that it starts in."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from completiond.core.errors import StartupError, hint, shown

_SEVERAL_NODES = ("data_parallel_address", "master_addr", "nnodes")


def prepare_environment(options: Mapping[str, Any]) -> None:
    """Call before importing vLLM. Variables that the operator has set are left alone."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    backends = (options.get("distributed_executor_backend"), options.get("data_parallel_backend"))
    if "ray" in backends:
        defaults["RAY_USAGE_STATS_ENABLED"] = "0"
    elif options.keys().isdisjoint(_SEVERAL_NODES):
        # vLLM's internal links have no authentication, so on one node they stay on loopback.
        defaults |= {
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def parse_arguments(options: Mapping[str, Any]) -> Any:
    """`AsyncEngineArgs`, as `vllm serve` would make them from the same flags."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"vLLM refuses its engine arguments: {message}")

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in options:
        if name.partition(".")[0] not in known:
            raise StartupError(f"vLLM has no engine argument {shown(name)}.{hint(name, known)}")
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = refuse
    if not any(name.startswith("structured_outputs_config") for name in options):
        # The embedded engine's grammar library, so that both accept the same constraints.
        options = {**options, "structured_outputs_config": {"backend": "guidance"}}
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(flags))
    if arguments.logprobs_mode != "raw_logprobs":
        refuse("`logprobs_mode` must stay raw_logprobs, or replies would be wrong.")
    if arguments.skip_tokenizer_init or arguments.max_logprobs == 0:
        refuse("completiond needs vLLM's tokenizer and `max_logprobs` of at least 1.")
    return arguments


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool) and "." not in name:
        return [f"--{'' if value else 'no-'}{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
