"""A command line that was written for `vllm serve`, as one of ours."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from completiond.core.errors import StartupError, hint, shown
from completiond.settings import read_text

_FLAG = re.compile(r"--?[A-Za-z]")
_RENAMED = {
    "allowed-origins": "cors-origins",
    "asc": "api-server-count",
    "max-lora-rank": "max-adapter-rank",
    "shutdown-timeout": "shutdown-grace",
}
_SAMPLING_DEFAULTS = "override-generation-config"
"""vLLM counts this among its engine's flags, but only its own server acts on it."""
_ALWAYS_ON = (
    *("enable-offline-docs", "enable-prompt-tokens-details", "enable-request-id-headers"),
    *("enable-scale-out", "enable-ssl-refresh", "enable-tokenizer-info-endpoint"),
    "disable-log-requests",  # vLLM no longer has this one, but many charts do.
)
"""Switches for what this server does in any case."""


class _Group(NamedTuple):
    """A flag, and the words after it."""

    name: str
    """In dashes, without the leading ones. It is empty for words before the first flag."""
    values: list[str]
    typed: list[str]


@dataclass
class Translation:
    words: list[str] = field(default_factory=list)
    """Our own flags and the model."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """To add to the setting of that name."""
    headless: bool = False


def translate(words: list[str], switches: Collection[str], options: Collection[str]) -> Translation:
    """`switches` and `options` name our own flags: those that take no value, and the others."""
    groups = list(_groups(words, options))
    result = Translation()
    models: list[str] = []
    foreign: list[str] = []
    from_file = _from_files(groups, options)
    fallback = [group.values[0] for group in from_file if group.name == "model"]
    given = {"model", *(group.name for group in groups)}
    groups = [group for group in from_file if group.name not in given] + groups
    implied = [*_ALWAYS_ON, *("enable-lora" for group in groups if group.name == "lora-modules")]
    for name, values, typed in groups:
        name, rest = _RENAMED.get(name, name), values
        if name == "config" and _is_yaml(values):
            rest = values[1:]
        elif name == "served-model-name" and values:
            result.words += [f"--served-name={values[0]}", *(f"--aliases={v}" for v in values[1:])]
            rest = []
        elif name == "lora-modules":
            result.words += [f"--adapters={_adapter(value)}" for value in values]
            rest = []
        elif name == "api-key" and values and (models or _names_model(groups) or fallback):
            result.words += [f"--api-key={value}" for value in values]
            rest = []
        elif name == "max-model-len" and values and not values[0].isdigit():
            foreign += typed  # vLLM also takes such values as 32k and auto.
            rest = []
        elif name in options:
            result.words += [f"--{name}", *values[:1]]
            rest = values[1:]
        elif name in switches:
            result.words += [typed[0].replace("_", "-")]
            rest = typed[1:]
        elif name == "return-tokens-as-token-ids":
            result.defaults["return_tokens_as_token_ids"] = True
        elif name.partition(".")[0] == _SAMPLING_DEFAULTS and values:
            result.defaults |= _sampling_defaults(name, values[0])
            rest = values[1:]
        elif name == "headless":
            result.headless = True
        elif name and name.removeprefix("no-") not in implied:
            foreign += typed
            rest = []
        models += rest
    if foreign:
        arguments, model = _engine_arguments(foreign, [*switches, *options])
        result.words[:0] = [f"--engine-arg={name}={value}" for name, value in arguments.items()]
        models += model
    result.words += models or ([] if _names_model(groups) else fallback)
    return result


def _groups(words: list[str], options: Collection[str]) -> Iterator[_Group]:
    group = _Group("", [], [])
    for word in words:
        # The value of one of our own options may start with a dash, as a key may.
        if _FLAG.match(word) and (group.values or group.name not in options):
            yield group
            name, equals, value = word.lstrip("-").partition("=")
            group = _Group(_in_full(name.replace("_", "-")), [value] if equals else [], [word])
        else:
            group.values.append(word)
            group.typed.append(word)
    yield group


def _in_full(name: str) -> str:
    """vLLM takes the start of a flag for all of it. Its parser sees to that for engine flags."""
    for shortest, full in (("served", "served-model-name"), ("lora-mod", "lora-modules")):
        if name.startswith(shortest) and full.startswith(name):
            return full
    return name


def _names_model(groups: list[_Group]) -> bool:
    return any(group.name in ("", "model") and group.values for group in groups)


def _is_yaml(values: list[str]) -> bool:
    return bool(values) and values[0].lower().endswith((".yaml", ".yml"))


def _from_files(groups: list[_Group], options: Collection[str]) -> list[_Group]:
    paths = [Path(values[0]) for name, values, _ in groups if name == "config" and _is_yaml(values)]
    return [group for path in paths for group in _yaml_groups(path, options)]


def _yaml_groups(path: Path, options: Collection[str]) -> Iterator[_Group]:
    import yaml

    text = read_text(path)
    try:
        # YAML would make 83 of the key 0123, and 1.1 of the name 1.10, so scalars stay as typed.
        table, as_typed = yaml.safe_load(text) or {}, yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(table, dict):
        raise StartupError(f"{path} should have a flag's name and its value on each line.")
    for key, value in table.items():
        flag, typed = str(key).lstrip("-"), as_typed.get(key, value)
        name = _in_full(flag.replace("_", "-"))
        pairs = zip(value, typed, strict=True) if isinstance(value, list) else [(value, typed)]
        values = [word if isinstance(word, str) else _text(item) for item, word in pairs]
        if value in (None, []):
            continue
        if _RENAMED.get(name, name) in options:
            yield from (_Group(name, [word], [f"--{flag}={word}"]) for word in values)
        elif (switch := str(value).lower()) in ("true", "false"):
            prefix = "no-" * (switch == "false")
            yield _Group(prefix + name, [], [f"--{prefix}{flag}"])
        else:
            yield _Group(name, values, [f"--{flag}", *values])


def _text(value: object) -> str:
    return (
        json.dumps(value, default=str) if isinstance(value, Mapping | list | bool) else str(value)
    )


def _adapter(value: str) -> str:
    if not value.lstrip().startswith("{"):
        return value
    try:
        return "{name}={path}".format_map(json.loads(value))
    except (ValueError, KeyError):
        problem = f"takes NAME=PATH, or JSON with a name and a path; got {shown(value)}"
        raise StartupError(f"--lora-modules {problem}.") from None


def _sampling_defaults(name: str, value: str) -> dict[str, Any]:
    key = name.partition(".")[2].replace("-", "_")
    try:
        return {key: json.loads(value)} if key else {**json.loads(value)}
    except (ValueError, TypeError):
        raise StartupError(f"--{name} takes JSON; got {shown(value)}.") from None


def _engine_arguments(words: list[str], ours: list[str]) -> tuple[dict[str, str], list[str]]:
    """The engine arguments among these words, and any word that stands for the model."""
    if find_spec("vllm"):
        from completiond.engines.vllm.startup.flags import read_flags

        arguments, others, models = read_flags(words, ours)
    else:
        arguments, others, models = _read_without_vllm(words)
    for name in others:
        if "log" not in name.split("_"):  # Those only shape vLLM's own log.
            flag, known = name.replace("_", "-"), [each.replace("-", "_") for each in ours]
            advice = hint(name, known).replace("_", "-")
            lacks = "" if find_spec("vllm") else " Flags for vLLM's engine need vLLM installed."
            raise StartupError(f"completiond does not offer --{flag}.{advice or lacks}")
    return {name: _text(value) for name, value in arguments.items()}, models


def _read_without_vllm(words: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    from completiond.engines.embedded.loading.options import Options

    arguments: dict[str, Any] = {}
    others, models = [], []
    for name, values, _ in list(_groups(words, ()))[1:]:
        plain = name.removeprefix("no-").replace("-", "_")
        is_switch = not values or plain.startswith(("enable", "disable", "trust"))
        models += values if is_switch else values[1:]
        if plain in Options.model_fields:
            arguments[plain] = not name.startswith("no-") if is_switch else values[0]
        elif not name.startswith("no-"):
            others.append(plain)
    return arguments, others, models
