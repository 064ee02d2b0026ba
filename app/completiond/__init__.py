"""An exact, replayable and fast server for raw text completion.

The names here are the whole public Python API. Every module below is private.
"""

from completiond.core.errors import CompletionError, StartupError
from completiond.dialects.openai.replies import Completion, Loglikelihood
from completiond.local import Model

__all__ = ["Completion", "CompletionError", "Loglikelihood", "Model", "StartupError"]
