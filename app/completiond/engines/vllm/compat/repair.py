"""A use of vLLM's internals, with its versions, its reason, and a check that they are there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from completiond.core.errors import StartupError
from completiond.engines.vllm.compat.versions import NEWEST, OLDEST, RELEASE, Release, shown


@dataclass(frozen=True)
class Repair:
    reason: str
    since: Release | None = None
    through: Release | None = None
    """The last release that needs it, if a later one is known not to."""

    @property
    def needed(self) -> bool:
        return (self.since or RELEASE) <= RELEASE <= (self.through or RELEASE)

    def find(self, path: str, owner: object = None) -> Any:
        """An attribute of `owner`, or with no owner one that is written as "module:name"."""
        try:
            return resolve_name(path) if owner is None else attrgetter(path)(owner)
        except (AttributeError, ImportError) as error:
            raise self.missing(path) from error

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper(self, original, ...)`, in the releases that need it."""
        if self.needed:
            owner, _, name = path.rpartition(".")
            setattr(self.find(owner), name, partialmethod(wrapper, self.find(path)))

    def missing(self, what: str) -> StartupError:
        return StartupError(
            f"vLLM {shown(RELEASE)} has no {what}. completiond needs it because {self.reason}. "
            f"Use vLLM {shown(OLDEST)} to {shown(NEWEST)}."
        )
