"""Where requests go. It is HTTP with or without a socket, so a line gets the same reply."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import httpx

from completiond.batch.tables.table import tell
from completiond.client import client_options
from completiond.settings import Settings, read_keys

Connect = Callable[[], httpx.AsyncClient]
Servers = AbstractAsyncContextManager[Sequence[Connect]]
_URL = re.compile(r"https?://|[^/]+:\d+(/|$)")


class Target(NamedTuple):
    """One model, on one or more servers."""

    open: Callable[[], Servers]
    """It may load the model, and blocks while it does."""
    model: str | None = None
    """The name for requests that give none."""
    is_own: bool = False
    """Whether it runs in this process."""


def choose_target(urls: Sequence[str], settings: Settings) -> Target:
    if not urls:
        from completiond.batch.sending.own_model import own_model

        return Target(partial(own_model, settings), is_own=True)
    model = settings.model if "model" in settings.model_fields_set else None
    return Target(partial(_servers, urls, settings), model)


def named_targets(
    arguments: Sequence[str], load: Callable[..., Settings]
) -> list[tuple[str, Target]]:
    """Each argument is a model or a URL, with any `,NAME=VALUE`. Returns each one's label too."""
    parts = [re.split(r",(?=[\w-]+=)", argument) for argument in arguments]
    own = sum(not _URL.match(name) for name, *_ in parts)
    targets = []
    for name, *pairs in parts:
        given = {key.replace("-", "_"): value for key, value in (p.split("=", 1) for p in pairs)}
        label = ",".join([name, *(f"{key}={given[key]}" for key in given if key != "api_key")])
        others = {key: given.pop(key) for key in list(given) if key not in Settings.model_fields}
        if _URL.match(name):
            target = choose_target([name], load(None, **given, engine_args=others))
        else:
            from completiond.batch.sending.own_model import sharing_the_gpu

            target = choose_target(
                [], sharing_the_gpu(load(name, **given, engine_args=others), own)
            )
        targets.append((label, target))
    return targets


def _servers(urls: Sequence[str], settings: Settings) -> Servers:
    unused = settings.model_dump(exclude_defaults=True).keys()
    if names := ", ".join(sorted(unused - {"model", "api_key", "api_key_file"})):
        tell(f"These settings do not apply to a server that is running: {names}.")
    key = next(iter(read_keys(settings)), None)
    # A reply has no deadline: behind a full queue, a long document can take any time.
    client = partial(httpx.AsyncClient, timeout=httpx.Timeout(None, connect=10))
    return nullcontext([partial(client, **client_options(url, key)) for url in urls])
