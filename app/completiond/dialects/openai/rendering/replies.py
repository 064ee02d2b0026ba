"""The shapes of replies, for the OpenAPI document and the Python API."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class Logprobs(BaseModel):
    tokens: list[str] = Field(description="Each token's text, or `bytes:` and its bytes.")
    token_logprobs: list[float | None] = Field(description="Null for a prompt's first token.")
    top_logprobs: list[dict[str, float] | None] | None = Field(
        description="The likeliest tokens, best first, and the actual one. Null for `logprobs: 0`."
    )
    text_offset: list[int] = Field(description="In code points, from the start of the prompt.")
    top_token_ids: list[dict[str, int] | None] | None = Field(
        None, description="With `return_token_ids`: the id of each key of `top_logprobs`."
    )


class RankedToken(BaseModel):
    logprob: float = Field(description="The model's own, in nats.")
    rank: int = Field(description="1 for the likeliest.")
    decoded_token: str = Field(description="As in `logprobs.tokens`.")


PromptLogprobs = Annotated[
    list[dict[int, RankedToken] | None] | None,
    Field(description="If asked for: null, then for each later token, it and the top k by id."),
]
PromptIds = Annotated[
    list[int] | None, Field(description="With `return_token_ids`: what the model saw before.")
]


class WeightVersion(BaseModel):
    version: str = Field(description="`default`, until a trainer updates the weights.")
    start: int = Field(description="The first of the sampled tokens that they drew.")
    end: int = Field(description="The token after the last.")


WeightVersions = Annotated[
    list[WeightVersion] | None,
    Field(description="On the last chunk, with `return_weight_versions` or if they have changed."),
]


class _Choice(BaseModel):
    index: int = Field(description="The prompt's number times `n`, plus the sample's.")
    finish_reason: Literal["stop", "length", "abort", "repetition"] | None = Field(
        description="Null until a choice's last chunk. `abort` comes only from a trainer's pause, "
        "and `repetition` only with `vllm_replies`."
    )
    stop_reason: str | int | None = Field(
        description="The stop string or token id that matched, `banned_strings` if bans left no "
        "way on, or `repetition_detected`."
    )
    seed: int | None = Field(description="Send it with `n: 1` to get this choice again.")
    token_ids: list[int] | None = Field(
        None, description="With `return_token_ids`: all that were sampled, a removed stop too."
    )
    sampled_logprobs: list[float] | None = Field(
        None, description="With that and `logprobs`: one for each of `token_ids`."
    )
    prompt_token_ids: PromptIds = None
    weight_versions: WeightVersions = None


class Choice(_Choice):
    text: str = Field(description="What follows the prompt. With `echo`, the prompt comes first.")
    logprobs: Logprobs | None = Field(description="Null unless asked for.")
    prompt_logprobs: PromptLogprobs = None


class PromptTokensDetails(BaseModel):
    cached_tokens: int = Field(description="Prompt tokens that did not have to be computed.")


class Usage(BaseModel):
    prompt_tokens: int = Field(description="Each prompt counts once.")
    completion_tokens: int = Field(description="Those of every candidate, up to its stop.")
    total_tokens: int = Field(description="The sum of the two.")
    prompt_tokens_details: PromptTokensDetails | None = Field(
        description="Null only with `vllm_replies`."
    )


class Warned(BaseModel):
    warnings: list[str] = Field([], description="What was ignored, lowered or cut.")


def _kind() -> Any:
    return Field(description="The kind of reply.")


class Reply(Warned):
    id: str = Field(description="The same in all chunks of a stream.")
    created: int = Field(description="In seconds since 1970.")
    model: str = Field(description="The name of the model or adapter that answered.")
    system_fingerprint: str = Field(description="Changes with the weights, engine and dtype.")
    usage: Usage | None = Field(None, description="In a stream, see `stream_options`.")


class Completion(Reply):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = _kind()
    choices: list[Choice] = Field(description="In order of `index`. A chunk has at most one.")


class ScoredToken(BaseModel):
    token: str = Field(description="Its text, or `bytes:` and its bytes.")
    id: int = Field(description="Its id.")
    logprob: float = Field(description="In nats.")
    offset: int = Field(description="In code points, from the start of the context.")
    rank: int = Field(description="1 plus the number of likelier tokens.")
    entropy: float | None = Field(None, description="With `entropy`: of its distribution, in nats.")


class ScoredWord(BaseModel):
    word: str = Field(description="With the space before it. The words join to the scored text.")
    logprob: float = Field(description="The sum over its tokens.")
    offset: int = Field(description="In code points, from the start of the context.")
    entropy: float | None = Field(None, description="With `entropy`: that of its first token.")
    corrected_logprob: float | None = Field(None, description="With `correct_words`.")


class ScoredContinuation(BaseModel):
    index: int = Field(description="Its place in `continuations`.")
    context: int | None = Field(None, description="With `contexts`: its context's place there.")
    overlap: str | None = Field(None, description="With `contexts`: that context's overlap.")
    logprob: float = Field(description="Of the overlap and the continuation, in nats.")
    token_count: int = Field(description="How many tokens were scored.")
    is_greedy: bool = Field(description="Whether each token is the likeliest at its position.")
    perplexity: float = Field(description="For each token.")
    bits_per_byte: float = Field(description="Over the UTF-8 of the overlap and the continuation.")
    probability: float = Field(description="Its share among its context's continuations.")
    corrected_logprob: float | None = Field(None, description="With `correct_words`: their sum.")
    tokens: list[ScoredToken] | None = Field(None, description="With `detail: tokens`.")
    words: list[ScoredWord] | None = Field(None, description="With `detail: words`.")


class Loglikelihood(Reply):
    """The scores of a context's continuations."""

    object: Literal["loglikelihood"] = _kind()
    overlap: str | None = Field(
        description="The end of the context that is scored with each of them. Null with `contexts`."
    )
    data: list[ScoredContinuation] = Field(description="Context by context, in order.")


class ChatToken(BaseModel):
    token: str = Field(description="Its text, or `bytes:` and its bytes.")
    logprob: float = Field(description="In nats.")
    bytes: list[int] = Field(description="Its bytes, which may be part of a character.")


class ChatEntry(ChatToken):
    top_logprobs: list[ChatToken] = Field(description="The likeliest tokens, best first.")


class ChatLogprobs(BaseModel):
    content: list[ChatEntry] = Field(description="One for each token of the message.")
    refusal: None = Field(description="Always null.")


class ChatMessage(BaseModel):
    role: Literal["assistant"] = Field(description="In a stream, only on the first chunk.")
    content: str = Field(description="The generated text.")
    refusal: None = Field(description="Always null.")


class ChatChoice(_Choice):
    message: ChatMessage = Field(description="In a stream it is called `delta`.")
    logprobs: ChatLogprobs | None = Field(description="Null unless asked for.")


class ChatCompletion(Reply):
    object: Literal["chat.completion"] = _kind()
    choices: list[ChatChoice] = Field(description="In order of `index`.")
    prompt_token_ids: PromptIds = None
    prompt_logprobs: PromptLogprobs = None


class Problem(BaseModel):
    message: str = Field(description="The field, the limit and the value.")
    type: str = Field(description="The kind of error, in OpenAI's words.")
    param: str | None = Field(description="The field at fault, as the client spelt it.")
    code: str | None = Field(description="Such as `context_length_exceeded`.")


class ErrorReply(BaseModel):
    error: Problem = Field(description="What went wrong.")
