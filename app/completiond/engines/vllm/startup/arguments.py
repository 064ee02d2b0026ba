"""Engine arguments, with our defaults, checked by vLLM's own parser."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import vllm
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import any_pattern_in_repo_files
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from completiond.core.errors import StartupError, hint, shown
from completiond.engines.vllm import WORKER_EXTENSION
from completiond.engines.vllm.processors import logits_processors


def parse_arguments(options: Mapping[str, Any]) -> Any:
    """`AsyncEngineArgs`, as `vllm serve` would make them from the same flags."""
    parser = vllm.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = _refuse
    arguments = vllm.AsyncEngineArgs.from_cli_args(parser.parse_args(_flags(options)))
    if not arguments.logprobs_mode.endswith("_logprobs"):
        _refuse("`logprobs_mode` must give logprobs and not logits, or replies would be wrong.")
    if arguments.skip_tokenizer_init or arguments.max_logprobs == 0:
        _refuse("completiond needs vLLM's tokenizer and `max_logprobs` of at least 1.")
    return arguments


def run_headless(options: Mapping[str, Any]) -> None:
    """What `vllm serve --headless` does, with the arguments that the first node gives vLLM."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    arguments = parse_arguments(options)
    if not (arguments.node_rank or arguments.data_parallel_size_local):
        raise StartupError("A worker needs its place among the nodes, such as --node-rank 1.")
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=True)
    if processors := logits_processors(config):
        options = {**options, "logits_processors": processors}
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    ServeSubcommand.cmd(parser.parse_args(["--headless", *_flags(options)]))


def _flags(options: Mapping[str, Any]) -> list[str]:
    known = [field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)]
    for name in options:
        if name.partition(".")[0] not in known:
            raise StartupError(f"vLLM has no engine argument {shown(name)}.{hint(name, known)}")
    defaults: dict[str, Any] = {"tokenizer_mode": _tokenizer_mode(options)}
    if not any(name.startswith("structured_outputs_config") for name in options):
        # The embedded engine's grammar library, so that both accept the same constraints.
        defaults["structured_outputs_config"] = {"backend": "guidance"}
    if current_platform.is_cpu():
        defaults["worker_extension_cls"] = WORKER_EXTENSION  # It brings the repairs for CPUs.
    return [word for name, value in {**defaults, **options}.items() for word in _flag(name, value)]


def _tokenizer_mode(options: Mapping[str, Any]) -> str:
    """Of a Mistral model's tokenizers, one that vLLM can use for constraints."""

    def has(pattern: str) -> bool:
        revision = options.get("tokenizer_revision", options.get("revision"))
        found: bool = any_pattern_in_repo_files(
            options.get("tokenizer", options["model"]),
            [pattern],
            revision=revision and str(revision),
            token=options.get("hf_token"),
        )
        return found

    if has("tekken.json"):
        return "auto" if has("tokenizer.json") else "mistral"
    return "hf" if has("tokenizer.model.v*") else "auto"


def _flag(name: str, value: object) -> list[str]:
    if name == "hf_token" and isinstance(value, bool):
        return [f"--{name}"] if value else []
    if isinstance(value, bool) and "." not in name:
        return [f"--{'' if value else 'no-'}{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]


def _refuse(message: str) -> NoReturn:
    raise StartupError(f"vLLM refuses its engine arguments: {message}")
