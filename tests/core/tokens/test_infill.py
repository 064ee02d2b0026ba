"""Each family's layout, as its makers write it, against the ids that reach the engine."""

from copy import copy

import pytest

from completiond.core.errors import CompletionError, StartupError
from completiond.core.tokens.infill import find_infill
from completiond.core.tokens.tokenizer import Tokenizer
from tests.support.plans import files, plan

BAR = "\N{FULLWIDTH VERTICAL LINE}"
FAMILIES = {
    "StarCoder2": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),
    "Qwen-Coder": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"),
    "CodeGemma": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_separator|>"),
    "DeepSeek-Coder": tuple(
        f"<{BAR}{name}{BAR}>" for name in ("fim▁begin", "fim▁hole", "fim▁end", "end▁of▁sentence")
    ),
    "CodeLlama": ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
}


def tokenizer_with(markers):
    backend = copy(files().tokenizer.backend)
    backend.add_special_tokens(list(markers))
    return Tokenizer(backend, eos_ids=[0], bos_id=0)


@pytest.mark.parametrize("markers", FAMILIES.values(), ids=FAMILIES)
def test_layout(markers):
    tokenizer = tokenizer_with(markers)
    prefix, suffix, middle, end = markers
    written_out = f"{prefix}def f():\n{suffix}\n    return x{middle}"
    planned = plan({"prompt": "def f():\n", "suffix": "\n    return x"}, tokenizer=tokenizer)
    assert planned.prompts[0].ids == tokenizer.encode(written_out).ids
    assert {0, tokenizer.backend.token_to_id(end)} <= planned.sampling.stop_ids
    with pytest.raises(CompletionError, match="echo"):
        plan({"prompt": "a", "suffix": "b", "echo": True}, tokenizer=tokenizer)


def test_a_configured_layout():
    tokenizer = tokenizer_with(["[P]", "[S]", "[M]", "[E]"])
    assert find_infill(tokenizer) is None
    infill = find_infill(tokenizer, ["[P]", "[S]", "[M]", "[E]"])
    assert (infill.prefix, infill.suffix, infill.middle) == (49152, 49153, 49154)
    assert 49155 in infill.ends
    with pytest.raises(StartupError, match=r"\[X\]"):
        find_infill(tokenizer, ["[P]", "[S]", "[X]"])


def test_an_empty_suffix_is_nothing_to_a_model_without_markers():
    assert (
        plan({"prompt": "a", "suffix": ""}).prompts[0].ids == plan({"prompt": "a"}).prompts[0].ids
    )
