"""The one request that every dialect is translated into: its fields, types and ranges."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from completiond.core.choices.repetition import RepetitionDetection
from completiond.core.request.constraint import ConstraintFields
from completiond.core.request.fields import NUMERIC, Fields, Text

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
TRUNCATIONS = ("truncate_prompt_tokens", "keep_first_tokens", "truncation_length")
"""The fields that ask for a prompt to be cut."""

_TEXT = TypeAdapter[str](Text)
_IDS = TypeAdapter[list[int]](Annotated[list[int], Field(fail_fast=True)])
_FORMS = "should be a string, a list of strings, a list of token ids, or a list of such lists"
_LIST_AS_TEXT = re.compile(r'\s*(\[\s*["\]]|"([^"\\]|\\.)*+"\s*,\s*")')
_UNCLEAR = re.compile(r""".,|,.|\A\s*(\[.|["'].+["']\s*\Z)""", re.DOTALL)


def one_prompt(value: object) -> str | list[int]:
    if isinstance(value, str):
        return _TEXT.validate_python(value)
    if not isinstance(value, list) or bool in (kinds := set(map(type, value))):
        raise ValueError(_FORMS)
    if not value:
        raise ValueError("should not be or hold an empty list")
    if kinds == {int}:
        return value  # Validating would copy millions of ids, while no other thread can run.
    try:
        return _IDS.validate_python(value)
    except ValidationError:
        raise ValueError(_FORMS) from None


def _prompts(value: object) -> list[str | list[int]]:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return [one_prompt(item) for item in value]
    return [one_prompt(value)]


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _listed_numbers(value: object) -> object:
    if bool in set(map(type, values := _listed(value))):
        raise ValueError("should hold token ids")
    return values


def _comma_separated(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _listed_or_json(value: object) -> object:
    """Front ends send a list as its JSON, with or without the brackets."""
    if not (isinstance(value, str) and _LIST_AS_TEXT.match(value)):
        return _listed(value)
    try:
        return json.loads(value if value.lstrip()[0] == "[" else f"[{value}]")
    except (ValueError, RecursionError):
        raise ValueError("should be a list of strings, or the JSON of one") from None


def _breakers(value: object) -> object:
    listed = _listed_or_json(value)
    if isinstance(value, str) and listed == [value] and _UNCLEAR.search(value):
        raise ValueError("could be one breaker or several, so it should be a list of strings")
    return listed


def _switch(value: object) -> object:
    return (1 if value else None) if isinstance(value, bool) else value


Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(
        _prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]] | None
    ),
]
Stops = Annotated[
    list[Text],
    Field(fail_fast=True),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]
TokenIds = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_listed_numbers)]
TopK = Annotated[Annotated[int, Field(ge=-1)] | None, BeforeValidator(_switch)]
Phrases = Annotated[
    list[Text],
    Field(fail_fast=True),
    BeforeValidator(_listed_or_json, json_schema_input_type=str | list[str]),
]
Breakers = Annotated[
    list[Text],
    Field(fail_fast=True),
    BeforeValidator(_breakers, json_schema_input_type=str | list[str]),
]
LogitBias = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    BeforeValidator(lambda value: {} if value == [] else value),  # PHP and Lua write {} as [].
]


def _number(default: Any, description: str, **limits: Any) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.append(NUMERIC)
    return field


class StreamOptions(Fields):
    include_usage: bool = Field(False, description="End with a chunk that holds the totals.")
    continuous_usage_stats: bool = Field(False, description="Put running totals on every chunk.")


class CompletionRequest(ConstraintFields):
    model: Text | None = Field(None, description="The served name or an alias.")
    prompt: Prompts = Field(
        [""], description='Text or token ids, one or several. "" or null starts a new document.'
    )
    suffix: Text | None = Field(None, description="The text after the gap, to fill in the middle.")
    max_tokens: int | None = _number(
        None, "0 generates nothing and -1 fills the window. The default is 16.", ge=-1
    )
    min_tokens: int = _number(0, "No stop acts within this many tokens.", ge=0)

    temperature: float = _number(1.0, "0 is greedy. Above 2 needs `temperature_last`.", ge=0, le=5)
    do_sample: bool = Field(True, description="False is greedy.")
    top_p: float = _number(1.0, "Keep the likeliest tokens up to this mass.", ge=0, le=1)
    top_k: int = _number(0, "Keep this many tokens. 0 and -1 keep all.", ge=-1)
    min_p: float = _number(0.0, "Keep tokens above this share of the best one.", ge=0, le=1)
    presence_penalty: float = _number(0.0, "Subtracted from generated tokens.", ge=-2, le=2)
    frequency_penalty: float = _number(0.0, "Subtracted once per occurrence.", ge=-2, le=2)
    repetition_penalty: float = _number(1.0, "Divides prompt and generated tokens.", gt=0)
    penalize_nl: bool = Field(True, description="False spares the line break these penalties.")
    logit_bias: LogitBias = Field(
        default_factory=dict, description="Token id to a value added to its logit."
    )
    allowed_token_ids: TokenIds = Field(default_factory=list, description="Sample only from these.")
    bad_words: Phrases = Field(
        default_factory=list, description="As in vLLM: the last token of each is masked."
    )
    custom_token_bans: Annotated[TokenIds, BeforeValidator(_comma_separated)] = Field(
        default_factory=list, description="Token ids that are never sampled."
    )
    seed: int = _number(-1, "Any int64. -1 draws one.", ge=-(2**63), lt=2**63)
    n: int = _number(1, "Choices per prompt.", ge=1)
    best_of: int = _number(0, "Candidates per prompt, ranked by mean logprob.", ge=0)

    token_healing: bool = Field(False, description="Let the model finish the prompt's last word.")
    banned_strings: Annotated[Phrases, AfterValidator(lambda bans: list(filter(None, bans)))] = (
        Field(default_factory=list, description="Text that is never generated, in any letter case.")
    )
    repetition_penalty_range: int = _number(0, "Penalise the last N tokens. 0 is all.", ge=-1)
    dry_multiplier: float = _number(0.0, "The penalty for extending a repeat.", ge=0, le=1e6)
    dry_base: float = _number(1.75, "Its growth with the repeat's length.", ge=0, le=1e6)
    dry_allowed_length: int = _number(2, "Shorter repeats are free.", ge=0)
    dry_sequence_breakers: Breakers = Field(["\n", ":", '"', "*"], description="They end a repeat.")
    dry_range: int = _number(0, "Search the last N tokens for repeats. 0 is all.", ge=-1)
    top_n_sigma: float = _number(
        0.0, "Keep logits within n standard deviations of the best. 0 is off.", ge=-1, le=1e6
    )
    typical_p: float = _number(1.0, "Keep the most typical tokens up to this mass.", ge=0, le=1)
    xtc_probability: float = _number(0.0, "How often to drop the top choices.", ge=0, le=1)
    xtc_threshold: float = _number(0.1, "The probability that makes a top choice.", ge=0, le=1)
    temperature_last: bool = Field(False, description="Apply temperature after the filters.")

    stop: Stops = Field(default_factory=list, description="Text that ends a choice.")
    stop_token_ids: TokenIds = Field(
        default_factory=list, description="Tokens that end a choice, beside EOS."
    )
    ignore_eos: bool = Field(False, description="Go on past the end-of-text token.")
    ban_eos_token: bool = Field(False, description="Never draw the end-of-text token.")
    include_stop_str_in_output: bool = Field(False, description="Keep the stop in the text.")
    repetition_detection: RepetitionDetection | None = Field(None, description="End a loop.")

    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    add_special_tokens: bool = Field(True, description="Give text the BOS that the model expects.")
    truncate_prompt_tokens: int | None = _number(
        None, "Keep the last N tokens; -1 keeps what leaves room for max_tokens.", ge=-1
    )
    truncation_side: Literal["left", "right"] = Field("left", description="Which end is cut.")
    keep_first_tokens: int | None = _number(
        None, "Cut what does not fit after the first N tokens, in large steps.", ge=0
    )
    truncation_length: Annotated[int | None, AfterValidator(lambda n: n or None)] = _number(
        None, "Cut the prompt so that it and `max_tokens` fit in N tokens.", ge=0
    )
    echo: bool = Field(False, description="Start each choice with its prompt.")
    logprobs: TopK = Field(None, description="Return logprobs, with this many alternatives.")
    prompt_logprobs: TopK = Field(None, description="The same for the prompt, in vLLM's shape.")
    logprob_token_ids: TokenIds = Field(
        default_factory=list, description="Alternatives, in place of the likeliest."
    )
    logprobs_mode: LogprobsMode | None = Field(
        None, description="The model's own logprobs, or those that were sampled from."
    )
    return_tokens_as_token_ids: bool = Field(False, description="Show tokens as `token_id:N`.")
    return_token_ids: bool = Field(False, description="Add token ids to each choice.")
    return_weight_versions: bool = Field(False, description="Say which weights drew each token.")
    cache_salt: Text | None = Field(
        None, max_length=1024, description="Only requests with the same salt share cached work."
    )

    stream: bool = Field(False, description="Reply with server-sent events.")
    stream_options: StreamOptions = StreamOptions()
    stream_interval: int = _number(1, "Tokens in a chunk.", ge=1)
    request_id: Text | None = Field(None, max_length=256, description="The end of the reply's id.")
    user: Text | None = Field(None, description="The client's label for its user. Not stored.")
    session_id: Text | None = Field(None, description="Its label for a session. Not stored.")
