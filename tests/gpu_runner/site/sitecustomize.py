"""Lets vLLM run its GPU model runner on a CPU, through Triton's interpreter.

Python imports this in every process that has its folder on PYTHONPATH, vLLM's workers included.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

from triton.backends import backends
from triton.runtime import interpreter

# vLLM's CPU build turns Triton off unless it has a back end by this name.
backends["cpu"] = backends["nvidia"]
_patch_language = interpreter._patch_lang_core


class _LoopIndex(int):
    """In a compiled kernel a loop's index is a tensor, and the top-p kernel casts one."""

    def to(self, dtype):
        return self


def _patch_language_and_loops(language, scope):
    _patch_language(language, scope)
    plain = language.range
    scope.set_attr(
        language, "range", lambda *bounds, **hints: map(_LoopIndex, plain(*bounds, **hints))
    )


interpreter._patch_lang_core = _patch_language_and_loops
