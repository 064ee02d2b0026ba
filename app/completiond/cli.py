"""The `completiond` command."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from completiond.core.errors import StartupError, shown
from completiond.settings import Settings, load_settings

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _setting(name: str, metavar: str | None = None, *flags: str) -> typer.models.OptionInfo:
    field = Settings.model_fields[name]
    default = f" [default: {field.default}]" if field.default else ""
    option: typer.models.OptionInfo = Option(
        *flags, help=f"{field.description}{default}", metavar=metavar, show_default=False
    )
    return option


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


@app.command()
def serve(
    model: Annotated[str | None, _setting("model", "NAME")] = None,
    engine: Annotated[str | None, _setting("engine", "auto|vllm|embedded")] = None,
    host: Annotated[str | None, _setting("host", "ADDRESS")] = None,
    port: Annotated[int | None, _setting("port", "N")] = None,
    dtype: Annotated[str | None, _setting("dtype", "TYPE")] = None,
    max_model_len: Annotated[int | None, _setting("max_model_len", "N")] = None,
    engine_arg: Annotated[list[str] | None, _setting("engine_args", "KEY=VALUE")] = None,
    api_key: Annotated[list[str] | None, _setting("api_key", "KEY")] = None,
    api_key_file: Annotated[Path | None, _setting("api_key_file", "FILE")] = None,
    allow_anonymous: Annotated[
        bool, _setting("allow_anonymous", None, "--allow-anonymous")
    ] = False,
    max_pending: Annotated[int | None, _setting("max_pending", "N")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")] = None,
) -> None:
    """Serve a model.

    Flags beat COMPLETIOND_* variables, which beat the TOML file. Both of those take further
    settings, listed in docs/configuration.md. --engine-arg and --api-key may be repeated.
    """
    from completiond.server import process

    try:
        flags = {
            "model": model,
            "engine": engine,
            "host": host,
            "port": port,
            "dtype": dtype,
            "max_model_len": max_model_len,
            "engine_args": dict(map(_pair, engine_arg or ())),
            "api_key": api_key or None,
            "api_key_file": api_key_file,
            "allow_anonymous": allow_anonymous or None,
            "max_pending": max_pending,
        }
        status = process.serve(load_settings(flags, config))
    except StartupError as error:
        typer.echo(f"completiond: {error}", err=True)
        status = 1
    raise typer.Exit(status)


def _pair(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not value:
        raise StartupError(f"--engine-arg takes KEY=VALUE; got {shown(argument)}.")
    return name, value


def main() -> None:
    app(prog_name="completiond")
