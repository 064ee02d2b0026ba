"""The `completiond` command."""

import signal
import sys
from collections.abc import Callable, Collection, Iterator
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from completiond.batch.commands import COMMANDS, Load
from completiond.core.errors import StartupError, shown
from completiond.settings import Settings, load_settings, read_keys
from completiond.vllm_flags import translate

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MODEL = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")]
_CONFIG = Annotated[
    Path | None, Option(metavar="FILE", help="A TOML file of settings, or for `serve` vLLM's YAML.")
]
_TO_LOAD = ("model", "engine", "dtype", "max_model_len", "engine_args", "adapters")
"""What the help shows of the settings, for a command that is no server."""
_MORE_FLAGS = (
    "Every setting of `completiond serve` is a flag here too. Give vLLM's own flags as "
    "--engine-arg, such as --engine-arg tensor_parallel_size=2."
)


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None)
                title = title or f"{parameter.param_type_name.title()}s"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class _AsVllm(_Command):
    """It also takes the flags of `vllm serve`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches: list[str] = []
        options: list[str] = []
        for parameter in self.get_params(ctx):
            names = [*parameter.opts, *parameter.secondary_opts]
            kind = switches if getattr(parameter, "is_flag", False) else options
            kind += [name[2:] for name in names if name.startswith("--")]
        ctx.obj = translate(["--help"] if "--help" in args else args, switches, options)
        return super().parse_args(ctx, ctx.obj.words)


def _parameters(listed: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A flag for each setting. Values stay text, for `load_settings` to check."""
    yield from (("name", _MODEL), ("config", _CONFIG))
    for title, names in Settings.groups().items():
        for name in names:
            field = Settings.model_fields[name]
            kind: Any = list[str] if get_origin(field.annotation) in (list, dict) else str
            default = f" [default: {field.default}]" if field.default else ""
            option = Option(
                *["--engine-arg"] * (name == "engine_args"),
                help=f"{field.description}{default}",
                metavar="KEY=VALUE" if name == "engine_args" else "VALUE",
                show_default=False,
                hidden=name not in listed,
                rich_help_panel=title,
            )
            yield name, Annotated[(bool if field.annotation is bool else kind) | None, option]


def _add(command: Callable[..., int], kind: type[_Command], listed: Collection[str]) -> None:
    """Add a command that takes every setting after its own parameters, and returns its status.

    Its help shows the settings that are `listed`.
    """
    first, *own = signature(command).parameters.values()
    finds_model = first.annotation == Load

    def run(ctx: typer.Context, config: Path | None, name: str | None = None, **flags: Any) -> None:
        arguments = [flags.pop(parameter.name) for parameter in own]
        flags["engine_args"] = dict(map(_pair, flags["engine_args"] or ()))
        for setting, value in flags.items():
            if isinstance(value, list) and setting != "api_key":  # A key may hold a comma.
                flags[setting] = ",".join(value)
        vllm = ctx.obj

        def load(model: str | None, /, **given: Any) -> Settings:
            if model and flags["model"]:
                raise StartupError("Give the model once: either as an argument or with --model.")
            given["engine_args"] = flags["engine_args"] | given.get("engine_args", {})
            given = flags | {"model": model or flags["model"]} | given
            return load_settings(given, config, vllm and vllm.defaults)

        if vllm and vllm.headless:
            raise typer.Exit(worker(load(name)))
        raise typer.Exit(command(load if finds_model else load(name), *arguments))

    parameters = [Parameter("ctx", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    parameters += own + [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _parameters(listed)
        if name != "name" or not finds_model
    ]
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    more = None if kind is _AsVllm else _MORE_FLAGS
    app.command(command.__name__, cls=kind, help=command.__doc__, epilog=more)(run)


def _pair(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not value:
        raise StartupError(f"--engine-arg takes KEY=VALUE; got {shown(argument)}.")
    return name, value


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"completiond {version('completiond')}")
        raise typer.Exit


@app.callback()
def completiond(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An exact, replayable and fast OpenAI-compatible server for raw text completion."""


def serve(settings: Settings) -> int:
    """Serve a model.

    Flags beat COMPLETIOND_* variables, which beat the TOML file. For a list, repeat the flag or
    separate the values by commas. Keys are never split.

    The flags of `vllm serve` work too, such as --tensor-parallel-size 2.
    """
    from completiond.server import process

    return process.serve(settings)


def worker(settings: Settings) -> int:
    """Run a further node of the vllm engine.

    Give it the server's model and settings, and its place, such as --node-rank 1.
    """
    # As a container's first process it would ignore SIGTERM until vLLM sets its own handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from completiond.service.loading.start import run_worker

    run_worker(settings)
    return 0


_add(serve, _AsVllm, Settings.model_fields)
for _command in COMMANDS:
    _add(_command, _Command, (*_TO_LOAD, "api_key"))
_add(worker, _AsVllm, _TO_LOAD)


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
