"""What an operator, a dialect and an engine each have to say about a request."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from completiond.core.errors import CompletionError, shown
from completiond.core.request.completion import CompletionRequest, LogprobsMode
from completiond.core.request.spellings import rename

_NO_DEFAULT = (
    *("model", "prompt", "suffix", "n", "best_of", "echo", "stream", "stream_interval"),
    *("logprobs", "prompt_logprobs", "logprob_token_ids", "return_token_ids", "request_id"),
)
"""With these, a client would get a reply of another shape than it asked for."""


def _table(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _request_fields(given: dict[str, Any]) -> dict[str, Any]:
    if barred := [name for name in given if name in _NO_DEFAULT]:
        raise ValueError(f"should not have `{barred[0]}`, which only a client can choose")
    try:
        request = CompletionRequest.parse(fields := rename(given).fields)
    except CompletionError as error:
        problem = error.message.partition("; got")[0].rstrip(".")
        raise ValueError(f"is not a valid request: {problem}") from None
    for name, advice in request.unknown():
        raise ValueError(f"has the unknown field {shown(name)}.{advice}".rstrip("."))
    return fields


class RequestLimits(BaseModel, title="Limits"):
    max_prompts: int = Field(2048, ge=1, description="Prompts per request.")
    max_sequences: int = Field(4096, ge=1, description="Prompts times candidates per request.")
    max_prompt_chars: int = Field(2_000_000, ge=1, description="Characters in one prompt.")
    max_stops: int = Field(256, ge=0, description="Stop strings, and stop token ids, per request.")
    max_stop_chars: int = Field(
        1024, ge=1, description="Characters in one stop string, ban, bad word or breaker."
    )
    max_logit_bias: int = Field(1024, ge=0, description="`logit_bias` entries.")
    max_logprob_entries: int = Field(
        8_000_000, ge=1, description="Tokens and alternatives that one reply may list."
    )
    max_reply_bytes: int = Field(
        256 * 2**20, ge=1, description="Text in one reply, and candidates kept for `best_of`."
    )
    max_constraint_chars: int = Field(
        65_536, ge=1, description="Characters in a schema, regex, grammar or list of choices."
    )


class RequestSettings(RequestLimits, title="Requests"):
    """The operator's part: the settings that validation reads."""

    strict: bool = Field(False, description="Refuse unknown fields instead of naming them.")
    defaults: Annotated[
        dict[str, Any], BeforeValidator(_table), AfterValidator(_request_fields)
    ] = Field({}, description="Request fields that apply where a client sends none.")
    default_max_tokens: int = Field(16, ge=-1, description="`max_tokens` when none is sent.")
    clamp_max_tokens: bool = Field(
        False, description="Lower `max_tokens` to fit the window, with a warning, instead of a 400."
    )
    offsets_from_zero: bool = Field(
        False, description="Start `text_offset` at 0 without `echo`, as `vllm serve` does."
    )
    draw_seeds: bool = Field(
        True, description="Draw a seed for requests that send none, so that they can be replayed."
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs", description="The default for requests, and the only one on the vllm engine."
    )
    return_sampling_mask: bool = Field(
        False, description="Give `/inference/v1/generate` the ids that each token's filters left."
    )
    max_logprobs: int = Field(
        20, ge=-1, description="Alternatives for each token. -1 allows the whole vocabulary."
    )

    def limit_logprobs(self, most: int) -> int:
        return most if self.max_logprobs < 0 else min(most, self.max_logprobs)


class NamedIds(NamedTuple):
    """Row i has ids to score in place of the prompt's token `start + i + 1`. -1 pads a row."""

    start: int
    rows: list[list[int]]


@dataclass(frozen=True)
class DialectOptions:
    """A dialect's part: what renaming its fields cannot express."""

    spelling: Mapping[str, str] = field(default_factory=dict)
    """Our field names to the client's."""
    unknown: Iterable[tuple[str, str]] = ()
    """Fields that the dialect itself did not know, each with a hint."""
    max_tokens: int | None = None
    """The default, in place of the operator's."""
    max_length: int | None = None
    """A bound on prompt and completion together."""
    bos_before_ids: bool = False
    offsets_from_zero: bool = False
    lists_stops: bool = False
    """Whether EOS and the tokens of a removed stop have entries in `logprobs`."""
    echo_has_ranks: bool = False
    """Whether `echo` with `logprobs` implies `prompt_logprobs`, unless the reply is streamed."""
    sampling_masks: bool = False
    """Whether the reply has a field for the ids that each token's filters left."""
    named_ids: NamedIds | None = None


@dataclass(frozen=True)
class EngineLimits:
    """An engine's part: the bounds beyond which it would fail or quietly do something else."""

    name: str
    window: int
    vocab_size: int
    max_logprobs: int = 20
    logprobs_modes: Collection[LogprobsMode] = get_args(LogprobsMode)
    max_logprob_token_ids: int | None = None
    min_temperature: float = 0.0
    max_logit_bias: int | None = None
    max_stop_ids_with_min_tokens: int | None = None
    why_no_entropy: str = ""
    """Empty if it gives entropies and corrected words. Otherwise, the error's reason why not."""
    entropy_window: int | None = None
    """The window for entropies and corrected words, if it is shorter."""
    short_window: str = ""
    """If the window is shorter than the model's, a sentence that says why."""

    @property
    def window_for_entropy(self) -> int:
        return self.entropy_window or self.window
