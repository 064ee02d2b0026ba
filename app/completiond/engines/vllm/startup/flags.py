"""Flags of `vllm serve`, read by vLLM's own parser so that any spelling of any release works."""

import argparse
import dataclasses
from typing import Any, NoReturn

import vllm
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from completiond.core.errors import StartupError, hint


def read_flags(words: list[str], ours: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The engine arguments, the names of the other flags, and the model if it is among the words.

    Values stay as they were typed, as those of `--engine-arg` do. `ours` are names for hints.
    """
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    parser.error = _refuse
    flags, defaults = parser._option_string_actions, {}
    for action in parser._actions:
        defaults[action.dest] = str(action.default)
        action.type, action.choices, action.default = None, None, argparse.SUPPRESS
    # A YAML file may say `false` of a switch that has no negative form.
    words = [word for word in words if word in flags or word.replace("--no-", "--") not in flags]
    for word in words:
        name = word.partition("=")[0].partition(".")[0].replace("_", "-")
        if name.startswith("--") and not any(flag.startswith(name) for flag in flags):
            known = [each.lstrip("-").replace("-", "_") for each in (*ours, *flags)]
            raise StartupError(f"There is no flag {name}.{hint(name[2:], known).replace('_', '-')}")
    given = vars(parser.parse_args(words))
    models = [given.pop("model_tag")] if "model_tag" in given else []
    engine = {field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)}
    others = [name for name in given.keys() - engine if str(given[name]) != defaults[name]]
    return {name: value for name, value in given.items() if name in engine}, sorted(others), models


def _refuse(message: str) -> NoReturn:
    raise StartupError(f"vLLM refuses its flags: {message}")
