"""The shapes of replies, for the OpenAPI document and the Python API."""

from typing import Literal

from pydantic import BaseModel, Field


class Logprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None
    text_offset: list[int] = Field(description="In code points, from the start of the prompt.")
    top_token_ids: list[dict[str, int] | None] | None = Field(
        None, description="With `return_token_ids`: the id of each key of `top_logprobs`."
    )


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None = Field(description="The stop string or token id that matched.")
    seed: int | None = Field(description="Send it with `n: 1` to get this choice again.")
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Choice(_Choice):
    text: str
    logprobs: Logprobs | None


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _Reply(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | None = None
    warnings: list[str] = []


class Completion(_Reply):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[Choice]


class ScoredToken(BaseModel):
    token: str
    id: int
    logprob: float
    offset: int = Field(description="In code points, from the start of the context.")


class ScoredWord(BaseModel):
    word: str = Field(description="With the space before it. The words join to the scored text.")
    logprob: float
    offset: int = Field(description="In code points, from the start of the context.")


class ScoredContinuation(BaseModel):
    index: int
    logprob: float = Field(description="Of the overlap and the continuation, in nats.")
    token_count: int
    is_greedy: bool = Field(description="Whether each token is the likeliest at its position.")
    perplexity: float = Field(description="For each token.")
    bits_per_byte: float = Field(description="Over the UTF-8 of the overlap and the continuation.")
    probability: float = Field(description="Its share among this request's continuations.")
    tokens: list[ScoredToken] | None = None
    words: list[ScoredWord] | None = None


class Loglikelihood(_Reply):
    """The scores of a context's continuations."""

    object: Literal["loglikelihood"]
    overlap: str = Field(description="The end of the context that is scored with each of them.")
    data: list[ScoredContinuation]


class ChatToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatEntry(ChatToken):
    top_logprobs: list[ChatToken]


class ChatLogprobs(BaseModel):
    content: list[ChatEntry]
    refusal: None


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Problem
