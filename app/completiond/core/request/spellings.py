"""What writers' front ends and vLLM's clients send beside our own fields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from completiond.core.errors import invalid, shown

_OTHER_NAMES = {
    "max_tokens": ("max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_length",),
    "stop": ("stopping_strings",),
    "seed": ("sampler_seed",),
    "add_special_tokens": ("add_bos_token",),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "repetition_penalty_range": ("rep_pen_range", "repeat_last_n"),
    "dry_range": ("dry_penalty_last_n",),
    "top_n_sigma": ("nsigma",),
    "typical_p": ("typical",),
    "keep_first_tokens": ("n_keep",),
    "truncation_length": ("num_ctx",),
    "guided_grammar": ("grammar", "grammar_string"),
    "guided_json": ("json_schema",),
    "guided_regex": ("regex_pattern",),
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases}

_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            *("top_a", "skew", "smoothing_factor", "mirostat", "mirostat_mode"),
            *("dynatemp_range", "dynamic_temperature", "epsilon_cutoff", "eta_cutoff"),
            *("no_repeat_ngram_size", "penalty_alpha", "repetition_decay", "max_tokens_second"),
            *("early_stopping", "use_beam_search", "watermarking", "priority"),
            *("routed_experts_prompt_start", "return_token_offsets"),
            *("no_stop_trim", "return_hidden_states"),  # vLLM's router adds these to every request.
        ),
        (0,),
    ),
    **dict.fromkeys(
        (
            *("tfs", "tfs_z", "num_beams", "length_penalty", "guidance_scale"),
            "encoder_repetition_penalty",
        ),
        (1,),
    ),
    **dict.fromkeys(("negative_prompt", "input_prefix", "input_suffix", "chat_template"), ("",)),
    **dict.fromkeys(("input_extra", "documents", "prompt_embeds", "logits_processors"), ([],)),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("min_keep", "rep_pen_slope"), (0, 1)),
    "adaptive_target": (-0.01, -1),
    "thinking_token_budget": (-1,),
    # We never put spaces around a token, and neither does vLLM with the tokenizers that we take.
    "spaces_between_special_tokens": (True, False),
    # A raw completion has no reasoning to set apart.
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), (True, False)),
}
"""Features that we lack, and the values that turn them off. False is 0 here, and true is 1."""

_INERT = (
    *("mirostat_tau", "mirostat_eta", "dynatemp_low", "dynatemp_high", "dynatemp_exponent"),
    *("smoothing_curve", "adaptive_decay", "api_type", "api_server"),
)
"""These mean nothing while those features are off. The last two are a proxy's own address."""
_RANGE = "repetition_penalty_range"
_EMPTY: tuple[object, ...] = (None, "", [], {})


class Renamed(NamedTuple):
    fields: dict[str, Any]
    spelling: dict[str, str]
    """Our names to the client's."""


def rename(sent: Mapping[str, Any]) -> Renamed:
    """The fields under our names. A feature that we lack is dropped if off, and refused if on.

    An alias that contradicts our own name stays as it is, and so is named as ignored.
    """
    fields, spelling = dict(sent), {}
    if fields.get("guided_json") == {}:  # Older SillyTavern always sends it.
        del fields["guided_json"]
    for name, value in sent.items():
        if ours := _our_name(name, value):
            if value in _EMPTY:
                if value == [] and fields.get(ours) is None:  # It still overrides a default.
                    fields[ours], spelling[ours] = value, name
                del fields[name]
                continue
            if fields.get(ours) in _EMPTY:
                fields[ours], spelling[ours] = value, name
            if fields[ours] == value:
                del fields[name]
            elif ours not in ALIASES.values() or ours.startswith("guided_"):
                raise invalid(name, f"contradicts `{spelling.get(ours, ours)}`.")
        elif name in _OFF and value is not None and value not in _OFF[name]:
            off = shown(_OFF[name][0])
            raise invalid(name, f"is a feature that this server lacks. Omit it, or send {off}.")
        elif name in _OFF or name in _INERT:
            del fields[name]
    # In llama.cpp, whose name this is, a range of 0 turns the penalty off.
    ranges = [name for name in (_RANGE, *_OTHER_NAMES[_RANGE]) if sent.get(name) is not None]
    if ranges == ["repeat_last_n"] and sent["repeat_last_n"] == 0:
        fields["repetition_penalty"] = 1
    return Renamed(fields, spelling)


def _our_name(name: str, value: object) -> str | None:
    if name != "banned_tokens":
        return ALIASES.get(name)
    # These are phrases to KoboldCpp and mikupad, and ids to TabbyAPI.
    phrases = isinstance(value, list) and any(isinstance(item, str) for item in value)
    return "banned_strings" if phrases else "custom_token_bans"
