"""A use of vLLM's internals, with its reason and a check that they are there."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import vllm

from completiond.core.errors import StartupError

log = logging.getLogger(__name__)
SUPPORTED = (0, 36)
ADVICE = "Use vLLM {}.{}.".format(*SUPPORTED)


def check_release() -> None:
    """A newer release may work, and the start will show if it does not."""
    release = vllm.__version_tuple__[:2]
    if release < SUPPORTED:
        raise StartupError(f"vLLM {vllm.__version__} is too old. {ADVICE}")
    if release > SUPPORTED:
        log.warning("vLLM %s is untested. %s", vllm.__version__, ADVICE)


@dataclass(frozen=True)
class Repair:
    reason: str

    def find(self, path: str, owner: object = None) -> Any:
        """An attribute of `owner`, or with no owner one that is written as "module:name"."""
        try:
            return resolve_name(path) if owner is None else attrgetter(path)(owner)
        except (AttributeError, ImportError) as error:
            raise StartupError(
                f"vLLM {vllm.__version__} has no {path}. completiond needs it because "
                f"{self.reason}. {ADVICE}"
            ) from error

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper(self, original, ...)`."""
        owner, _, name = path.rpartition(".")
        setattr(self.find(owner), name, partialmethod(wrapper, self.find(path)))
