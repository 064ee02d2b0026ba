"""Every setting, and where values come from: flags, then variables, then the TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from inspect import get_annotations
from io import StringIO
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    SecretStr,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
)

from completiond.core.encoding import decode_text
from completiond.core.errors import StartupError, hint, shown
from completiond.core.request.fields import explain
from completiond.core.request.options import RequestLimits, RequestSettings

PREFIX = "COMPLETIOND_"
# Kubernetes defines these in every pod once a service is named completiond.
_SERVICE_LINK = re.compile(rf"{PREFIX}(SERVICE_(HOST|PORT)|PORT_\d|PORT=tcp://)")


def _split(value: object) -> object:
    """A list from a variable is JSON, or comma-separated."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _pairs(value: object) -> object:
    """A table of paths. From a flag or a variable it is JSON, or comma-separated NAME=VALUE."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: str(path) if isinstance(path, Path) else path for name, path in value.items()}
    if not isinstance(items := _split(value), list):
        return items
    table = {}
    for item in items:
        name, _, place = (part.strip() for part in str(item).partition("="))
        if not (name and place) or name in table:
            raise ValueError("should be NAME=PATH for each adapter, with no name twice")
        table[name] = place
    return table


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _prefix(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


_LIST = BeforeValidator(_split)
_WORD = BeforeValidator(_lower)
_typed = TypeAdapter[Any](
    Annotated[
        Json[StrictInt | StrictBool | str | list[Any] | dict[str, Any] | None]
        | Annotated[Literal["true", "false"], _WORD, AfterValidator(json.loads)]
        | Any,
        Field(union_mode="left_to_right"),
    ]
).validate_python
"""An engine argument from text. Decimals stay text, which keeps a revision such as "1e5"."""
DialectName = Literal["runpod", "llm_engine", "metaseq", "mii"]


class _Model(BaseModel, title="Model"):
    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M", description="A hub name, a folder or a GGUF file."
    )
    served_name: str | None = Field(None, description="The name in replies, if not `model`.")
    aliases: Annotated[list[str], _LIST] = Field(
        [], description="Other names that requests may use. `*` accepts any."
    )
    engine: Annotated[Literal["auto", "vllm", "embedded"], _WORD] = Field(
        "auto",
        description="`auto` is `vllm` where it is installed, except for a GGUF file.",
    )
    dtype: Annotated[str | None, _WORD] = Field(None, description="Such as float32 or bfloat16.")
    max_model_len: int | None = Field(None, ge=2, description="The window, if not the model's.")
    deterministic: bool = Field(
        False, description="Results that do not depend on the batch, or else refuse to start."
    )
    engine_args: dict[str, Any] = Field(
        {}, description="Passed to the engine. Its flag is repeatable."
    )
    score_cache_mib: float = Field(
        256, ge=0, le=2**30, description="For prompt logprobs. 0 turns it off."
    )
    chat_template: Path | None = Field(None, description="A Jinja file to use for chat.")
    trust_request_chat_template: bool = Field(
        False, description="Render a request's own `chat_template`, in a sandbox."
    )
    fim_tokens: Annotated[list[str], _LIST] = Field(
        [], description="The prefix, suffix and middle markers, then any end tokens."
    )


class _Weights(BaseModel, title="Adapters and training"):
    adapters: Annotated[dict[str, str], BeforeValidator(_pairs)] = Field(
        {}, description="LoRA adapters, each as NAME=PATH, where PATH is a folder or a hub name."
    )
    adapter_dir: Path | None = Field(
        None, description="Lets clients load adapters from inside this folder, and unload them."
    )
    max_adapters: int = Field(32, ge=1, description="Adapters loaded at once.")
    max_adapter_rank: int = Field(64, ge=1, le=512, description="The rank of an adapter.")
    training: bool = Field(
        False, description="Let clients pause the server and change its weights."
    )
    weights_dir: Path | None = Field(
        None,
        description="With `training`, the folder from inside which they may load full weights.",
    )
    pause_timeout: float = Field(
        600, gt=0, description="Seconds that a pause may go without a call from its trainer."
    )


class _Server(BaseModel, title="Server"):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one.")
    root_path: Annotated[str, AfterValidator(_prefix)] = Field(
        "", description="The prefix under which a proxy offers the routes."
    )
    api_server_count: int | None = Field(
        None, ge=1, le=256, description="Request processes, if not one for each data-parallel rank."
    )
    disabled_dialects: Annotated[list[Annotated[DialectName, _WORD]], _LIST] = Field(
        [], description="Any of runpod, llm_engine, metaseq and mii."
    )
    vllm_replies: bool = Field(
        False, description="Give replies the shapes of `vllm serve`. On by default with `training`."
    )
    log_format: Annotated[Literal["text", "json"], _WORD] = Field(
        "text", description="`text` or `json`."
    )


class _Access(BaseModel, title="Access"):
    api_key: Annotated[list[SecretStr], _LIST] = Field([], description="Keys that clients send.")
    api_key_file: Path | None = Field(None, description="A file of keys, one a line.")
    allow_anonymous: bool = Field(False, description="Listen beyond loopback without a key.")
    cors_origins: Annotated[list[str], _LIST] = Field(
        [], description="Origins whose pages may call the server. `*` allows any."
    )
    public_metrics: bool = Field(False, description="Give `/metrics` to clients without a key.")
    ssl_certfile: Path | None = Field(None, description="A certificate in PEM, which turns TLS on.")
    ssl_keyfile: Path | None = Field(None, description="Its private key, if not in that file.")
    ssl_ca_certs: Path | None = Field(None, description="Who may sign clients' certificates.")
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="A client's certificate is 0 unread, 1 optional or 2 required."
    )
    ssl_ciphers: str | None = Field(None, description="For TLS 1.2, in OpenSSL's format.")


class _Limits(BaseModel, title="Limits"):
    max_pending: int = Field(1024, ge=1, description="Requests in progress, before a 429.")
    max_body_bytes: int = Field(32 * 2**20, ge=1, description="The size of a request body.")
    max_pending_bytes: int = Field(
        128 * 2**20, ge=1, description="The bodies of all requests in progress, before a 429."
    )
    max_pending_reply_bytes: int = Field(
        384 * 2**20, ge=1, description="The replies of all requests in progress, before one waits."
    )
    max_json_depth: int = Field(64, ge=2, le=200, description="The nesting of a request body.")
    max_json_nodes: int = Field(100_000, ge=1, description="Strings, arrays and objects in a body.")
    client_timeout: float = Field(60, gt=0, description="Seconds that a client may stall.")
    stall_timeout: float = Field(
        120, gt=0, description="Seconds without an engine step before `/health` fails."
    )
    shutdown_grace: float = Field(25, ge=0, description="Seconds to finish work after SIGTERM.")
    runpod_max_jobs: int = Field(10_000, ge=1, description="RunPod jobs kept in memory.")
    runpod_max_mib: float = Field(256, gt=0, description="RunPod results kept in memory.")
    runpod_keep_seconds: float = Field(1800, gt=0, description="How long a result is kept.")


class Settings(_Model, _Server, _Access, RequestSettings, _Weights, _Limits):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @classmethod
    def groups(cls) -> dict[str, list[str]]:
        """The names of all settings, under the headings that the help and the manual give them."""
        groups: dict[str, list[str]] = {}
        for part in (_Model, _Server, _Access, RequestSettings, _Weights, _Limits, RequestLimits):
            groups.setdefault(str(part.model_config["title"]), []).extend(get_annotations(part))
        return groups

    @property
    def replies_as_vllm(self) -> bool:
        """Trainers count on a logprob for every sampled id, which only these shapes have."""
        return self.vllm_replies if "vllm_replies" in self.model_fields_set else self.training

    @property
    def uses_adapters(self) -> bool:
        return bool(self.adapters or self.adapter_dir)

    def engine_options(self) -> dict[str, Any]:
        own = {"model": self.model, "dtype": self.dtype, "max_model_len": self.max_model_len}
        return self.engine_args | {name: value for name, value in own.items() if value}


def load_settings(
    given: Mapping[str, Any],
    config: Path | None = None,
    more_defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Merge the layers. `engine_args` merges key by key; any other value is replaced whole.

    `more_defaults` are added to `defaults`, whichever layer gave those.
    """
    variables = {
        name.removeprefix(PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and not _SERVICE_LINK.match(f"{name}={value}")
    }
    named = variables.pop("CONFIG", None)
    config = config or (Path(named) if named else None)
    merged: dict[str, Any] = {"engine_args": {}}
    for source, values in (
        (str(config), _read_toml(config) if config else {}),
        (f"the {PREFIX}* variables", variables),
        ("the arguments", given),
    ):
        layer = _layer(source, values)
        merged |= layer | {"engine_args": merged["engine_args"] | layer.get("engine_args", {})}
    if more_defaults:
        defaults = Settings.model_validate(merged).defaults | dict(more_defaults)
        merged |= _layer("the arguments", {"defaults": defaults})
    return Settings.model_validate(merged)


def read_text(path: Path) -> str:
    try:
        return StringIO(decode_text(path.expanduser().read_bytes()), newline=None).read()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} {error}.") from None


def read_keys(settings: Settings) -> list[str]:
    keys = [key.get_secret_value().strip() for key in settings.api_key]
    if not all(keys):
        raise StartupError("`api_key` is empty.")
    if path := settings.api_key_file:
        lines = [line.strip() for line in read_text(path).splitlines()]
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise StartupError(f"{path} holds no key.")
        keys += listed
    # A deployment that was written for vLLM has its key there.
    return keys or list(filter(None, [os.environ.get("VLLM_API_KEY", "").strip()]))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        # Without a last newline, an error on the last line would not give its number.
        values = _normalised(str(path), tomllib.loads(read_text(path) + "\n"))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}.") from None
    # TOML has lists of its own, so a comma in its `api_key` is part of the key.
    return values | ({"api_key": [key]} if isinstance(key := values.get("api_key"), str) else {})


def _layer(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """One source's values, checked alone so that an error can name the source."""
    layer = _normalised(source, values)
    for name in layer:
        if name not in Settings.model_fields:
            advice = hint(name, Settings.model_fields)
            raise StartupError(f"Unknown setting {shown(name)} in {source}.{advice}")
    if isinstance(arguments := _typed(layer.get("engine_args")), dict):
        layer["engine_args"] = {
            name: _typed(value) for name, value in _normalised(source, arguments).items()
        }
        if "model" in layer["engine_args"]:
            raise StartupError(f"In {source}, `model` is a setting and not an engine argument.")
    try:
        Settings.model_validate(layer)
    except ValidationError as error:
        problem = explain(error)
        secret = problem.param == "api_key"
        message = "`api_key` should be a string or a list of them." if secret else problem.message
        raise StartupError(f"In {source}, {message}") from None
    return layer


def _normalised(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Names in lower case with underscores. An empty value is one that was not given."""
    result = {}
    for spelt, value in values.items():
        name = spelt.strip().removeprefix("--").lower().replace("-", "_")
        if name in result:
            raise StartupError(f"{shown(spelt)} is given twice in {source}.")
        if (value := value.strip() if isinstance(value, str) else value) not in (None, ""):
            result[name] = value
    return result
