"""Fill-in-the-middle: how each family of code models lays out a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from completiond.core.errors import StartupError, shown
from completiond.core.tokens.tokenizer import Tokenizer

# The markers before the prefix, the suffix and the middle, then the tokens that end the middle.
_FAMILIES = {
    "StarCoder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>", "<file_sep>"),
    "Qwen-Coder and CodeGemma": (
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|endoftext|>",
        "<|fim_pad|>",
        "<|im_end|>",
        "<|repo_name|>",
        "<|file_sep|>",
        "<|file_separator|>",
    ),
    "DeepSeek-Coder": (
        "<\uff5cfim▁begin\uff5c>",
        "<\uff5cfim▁hole\uff5c>",
        "<\uff5cfim▁end\uff5c>",
        "<\uff5cend▁of▁sentence\uff5c>",
    ),
    "CodeLlama": ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
}


@dataclass(frozen=True, slots=True)
class Infill:
    prefix: int
    suffix: int
    middle: int
    ends: frozenset[int]


def find_infill(tokenizer: Tokenizer, configured: Sequence[str] = ()) -> Infill | None:
    """The layout that the operator gave, or the first whose markers the tokenizer has."""
    lookup = tokenizer.backend.token_to_id
    if 0 < len(configured) < 3:
        raise StartupError("`fim_tokens` needs the prefix, suffix and middle markers.")
    for token in configured:
        if lookup(token) is None:
            raise StartupError(f"`fim_tokens` has {shown(token)}, which is not a single token.")
    for family in [configured] if configured else _FAMILIES.values():
        ids = [lookup(token) for token in family]
        prefix, suffix, middle = ids[:3]
        if prefix is not None and suffix is not None and middle is not None:
            return Infill(prefix, suffix, middle, frozenset(i for i in ids if i is not None))
    return None


def find_cursor(ids: list[int], markers: Infill | None) -> int:
    """Where new text goes: before the suffix if the ids have these markers, or else at the end."""
    if markers and ids[-1:] == [markers.middle] and markers.suffix in ids:
        return len(ids) - 1 - ids[::-1].index(markers.suffix)
    return len(ids)
