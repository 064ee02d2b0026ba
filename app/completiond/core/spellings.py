"""What writers' front ends and vLLM's clients send beside our own fields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_OTHER_NAMES = {
    "max_tokens": ("max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_length",),
    "stop": ("stopping_strings",),
    "seed": ("sampler_seed",),
    "ignore_eos": ("ban_eos_token",),
    "add_special_tokens": ("add_bos_token",),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "repetition_penalty_range": ("rep_pen_range", "repeat_last_n"),
    "dry_range": ("dry_penalty_last_n",),
    "top_n_sigma": ("nsigma",),
    "typical_p": ("typical",),
    "keep_first_tokens": ("n_keep",),
    "truncation_length": ("num_ctx",),
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases}

_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            *("top_a", "skew", "smoothing_factor", "mirostat", "mirostat_mode"),
            *("dynatemp_range", "dynamic_temperature", "epsilon_cutoff", "eta_cutoff"),
            *("no_repeat_ngram_size", "penalty_alpha", "repetition_decay", "max_tokens_second"),
            *("early_stopping", "use_beam_search", "watermarking", "priority"),
            *("routed_experts_prompt_start", "return_token_offsets", "return_weight_versions"),
        ),
        (0,),
    ),
    **dict.fromkeys(
        (
            *("tfs", "tfs_z", "num_beams", "length_penalty", "guidance_scale", "do_sample"),
            "encoder_repetition_penalty",
        ),
        (1,),
    ),
    **dict.fromkeys(("negative_prompt", "grammar", "grammar_string"), ("",)),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("min_keep", "rep_pen_slope"), (0, 1)),
    "adaptive_target": (-0.01, -1),
    "thinking_token_budget": (-1,),
    # We never put spaces around a token, and neither does vLLM with the tokenizers that we take.
    "spaces_between_special_tokens": (True, False),
    # A raw completion has no reasoning to set apart.
    "include_reasoning": (True, False),
}
"""Features that we lack, and the values that turn them off. False is 0 here, and true is 1."""

_MIROSTAT, _DYNAMIC = ("mirostat", "mirostat_mode"), ("dynatemp_range", "dynamic_temperature")
_SWITCHES = {
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), _MIROSTAT),
    **dict.fromkeys(("dynatemp_low", "dynatemp_high", "dynatemp_exponent"), _DYNAMIC),
    "smoothing_curve": ("smoothing_factor",),
    "adaptive_decay": ("adaptive_target",),
    "api_type": (),
    "api_server": (),
}
"""Fields that mean nothing unless one of these is on. The last two are a proxy's own address."""


class Renamed(NamedTuple):
    fields: dict[str, Any]
    spelling: dict[str, str]
    """Our names to the client's."""


def rename(sent: Mapping[str, Any]) -> Renamed:
    """The fields under our names, without those that are off.

    An alias that contradicts our own name stays as it is, and so is named as ignored.
    """
    fields, spelling = dict(sent), {}

    def is_off(name: str) -> bool:
        return sent.get(name) is None or sent[name] in _OFF[name]

    for name, value in sent.items():
        if (ours := ALIASES.get(name)) and value is not None:
            if fields.get(ours) is None:
                fields[ours], spelling[ours] = value, name
            if fields[ours] == value:
                del fields[name]
        elif (name in _OFF or name in _SWITCHES) and all(map(is_off, _SWITCHES.get(name, [name]))):
            del fields[name]
    return Renamed(fields, spelling)
