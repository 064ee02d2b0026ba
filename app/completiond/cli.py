"""The `completiond` command."""

import signal
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from typer import Argument, Option

from completiond.batch.commands import COMMANDS, Load
from completiond.core.errors import StartupError, shown
from completiond.settings import Settings, load_settings, read_keys

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MODEL = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")]
_CONFIG = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
_OWN = Settings.__annotations__
_PAIRS = Annotated[
    list[str] | None,
    Option("--engine-arg", metavar="KEY=VALUE", help="Passed to the engine. May be repeated."),
]


def _parameters() -> Iterator[tuple[str, Any]]:
    """A flag for each setting. Values stay text, for `load_settings` to check."""
    yield from (("name", _MODEL), ("config", _CONFIG), ("engine_args", _PAIRS))
    # The inherited settings are mostly limits, so they come last.
    fields = sorted(Settings.model_fields.items(), key=lambda item: item[0] not in _OWN)
    for name, field in fields:
        kind: Any = list[str] if get_origin(field.annotation) in (list, dict) else str
        default = f" [default: {field.default}]" if field.default else ""
        option = Option(help=f"{field.description}{default}", metavar="VALUE", show_default=False)
        if name != "engine_args":
            yield name, Annotated[(bool if field.annotation is bool else kind) | None, option]


def _with_settings(command: Callable[..., int]) -> None:
    """Add a command that takes every setting after its own parameters, and returns its status."""
    first, *own = signature(command).parameters.values()
    finds_model = first.annotation == Load

    def run(config: Path | None, name: str | None = None, **flags: Any) -> None:
        arguments = [flags.pop(parameter.name) for parameter in own]
        flags["engine_args"] = dict(map(_pair, flags["engine_args"] or ()))
        for setting, value in flags.items():
            if isinstance(value, list) and setting != "api_key":  # A key may hold a comma.
                flags[setting] = ",".join(value)

        def load(model: str | None, /, **given: Any) -> Settings:
            if model and flags["model"]:
                raise StartupError("Give the model once: either as an argument or with --model.")
            given["engine_args"] = flags["engine_args"] | given.get("engine_args", {})
            return load_settings(flags | {"model": model or flags["model"]} | given, config)

        raise typer.Exit(command(load if finds_model else load(name), *arguments))

    parameters = own + [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _parameters()
        if name != "name" or not finds_model
    ]
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command.__name__, help=command.__doc__)(run)


def _pair(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not value:
        raise StartupError(f"--engine-arg takes KEY=VALUE; got {shown(argument)}.")
    return name, value


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"completiond {version('completiond')}")
        raise typer.Exit


@app.callback()
def completiond(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An exact, replayable and fast OpenAI-compatible server for raw text completion."""


@_with_settings
def serve(settings: Settings) -> int:
    """Serve a model.

    Flags beat COMPLETIOND_* variables, which beat the TOML file. For a list, repeat the flag or
    separate the values by commas. Keys are never split.
    """
    from completiond.server import process

    return process.serve(settings)


for _command in COMMANDS:
    _with_settings(_command)


@_with_settings
def worker(settings: Settings) -> int:
    """Run a further node of the vllm engine.

    Give it the server's model and settings, and its place, such as --engine-arg node_rank=1.
    """
    # As a container's first process it would ignore SIGTERM until vLLM sets its own handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from completiond.service.loading import run_worker

    run_worker(settings)
    return 0


@app.command()
def check(
    url: Annotated[str, Argument(metavar="URL", help="Such as http://127.0.0.1:8000.")],
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="The server's key, if no setting gives it.")
    ] = None,
) -> None:
    """Test a running server's streams, stops, offsets, seeds and scores.

    It needs no reference model. The exit status is 1 if any test fails.
    """
    from completiond.check.report import run_checks

    key = api_key or next(iter(read_keys(load_settings({}))), None)
    raise typer.Exit(not run_checks(url, key, typer.echo))


def main() -> None:
    try:
        app(prog_name="completiond")
    except StartupError as error:
        typer.echo(f"completiond: {error}", err=True)
        raise SystemExit(1) from None
