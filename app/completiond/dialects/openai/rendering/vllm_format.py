"""The shapes of `vllm serve` where ours differ on purpose, for the `vllm_replies` setting."""

from dataclasses import replace
from functools import partial

from completiond.core.choices.events import Delta
from completiond.core.request.options import DialectOptions
from completiond.dialects.openai.rendering.logprobs import TopLogprobs
from completiond.dialects.openai.rendering.render import Json, ReplyFormat, text_choice, usage
from completiond.service.jobs.completion import CompletionJob
from completiond.settings import Settings

_CHOICE = dict.fromkeys(
    ("token_ids", "prompt_token_ids", "prompt_logprobs", "routed_experts", "weight_versions")
)
_WHOLE = dict.fromkeys(("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics"))
_CHAT_PROMPT = dict.fromkeys(("prompt_token_ids", "prompt_logprobs"))


def as_configured(
    settings: Settings, options: DialectOptions, form: ReplyFormat
) -> tuple[DialectOptions, ReplyFormat]:
    """Takes those of /v1/completions or of chat."""
    if not settings.replies_as_vllm:
        return options, form
    is_chat = form.choice is not text_choice
    own_choice = form.choice if is_chat else partial(text_choice, top=TopLogprobs.ACTUAL_FIRST)

    def choice(job: CompletionJob, delta: Delta) -> Json:
        fields = own_choice(job, delta)
        if job.plan.reply.repetition_detection and delta.stop_reason == "repetition_detected":
            fields["finish_reason"] = "repetition"
        return fields | {name: None for name in _CHOICE if name not in fields}

    def top_level(job: CompletionJob, delta: Delta) -> Json:
        prompt = _CHAT_PROMPT | form.top_level(job, delta) if is_chat else {}
        return prompt if job.plan.reply.stream else prompt | _WHOLE

    return (
        replace(options, offsets_from_zero=True, lists_stops=True, echo_has_ranks=True),
        replace(form, choice=choice, usage=_usage, top_level=top_level, running_usage_alone=False),
    )


def _usage(job: CompletionJob, sampled: int) -> Json:
    return usage(job, sampled) | {"prompt_tokens_details": None, "completion_tokens_details": None}
