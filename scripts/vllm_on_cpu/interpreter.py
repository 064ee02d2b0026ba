"""Mends and speeds up Triton's interpreter. `patch.py` makes vLLM import this."""

import dataclasses
from functools import cache
from types import SimpleNamespace

from triton.backends import backends
from triton.runtime import interpreter

from . import shortcuts

# On a CPU, vLLM turns Triton off unless it has a back end by this name.
backends["cpu"] = backends["nvidia"]
_patch_core, _patch = interpreter._patch_lang_core, interpreter._patch_lang


class _LoopIndex(int):
    """In a compiled kernel a loop's index is a tensor, and some kernels cast one."""

    def to(self, dtype):
        return self


def _patch_core_and_loops(language, scope):
    _patch_core(language, scope)
    plain = language.range
    scope.set_attr(
        language, "range", lambda *bounds, **hints: map(_LoopIndex, plain(*bounds, **hints))
    )


@cache
def _patch_for_good():
    """Triton patches its language anew for each call, which takes longer than most kernels."""
    import triton.language as tl

    _patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    shortcuts.install()
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang_core = _patch_core_and_loops
interpreter._patch_lang = lambda _: _patch_for_good()
# The tensors are on the host already.
interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
# Each sum would be done again in 64 bits, for an assertion that only a debug build makes.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
