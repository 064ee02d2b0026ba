"""An exact, replayable and fast server for raw text completion.

The names here are the whole public Python API. Every module below is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from completiond.core.errors import CompletionError, StartupError

if TYPE_CHECKING:
    from completiond.dialects.openai.rendering.replies import Completion, Loglikelihood
    from completiond.local import Model

__all__ = ["Completion", "CompletionError", "Loglikelihood", "Model", "StartupError"]

if not TYPE_CHECKING:

    def __getattr__(name):
        """These load on first use, since a command that only calls a server needs none of them."""
        if name not in __all__:
            raise AttributeError(f"module 'completiond' has no attribute {name!r}")
        return getattr(import_module("completiond.local"), name)

    def __dir__():
        return __all__
