"""The fields of POST /v1/loglikelihood."""

from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from completiond.core.request.completion import Prompts, one_prompt
from completiond.core.request.fields import NUMERIC, Fields, Text


def _context(value: object) -> str | list[int]:
    try:
        return "" if value == [] else one_prompt(value)
    except ValueError:
        raise ValueError("should be one string, or one list of token ids") from None


Context = Annotated[
    str | list[int], PlainValidator(_context, json_schema_input_type=str | list[int])
]


class LoglikelihoodRequest(Fields):
    model: Text | None = Field(None, description="The served name or an alias.")
    context: Context = Field(
        "", description="Text or token ids, not scored. If empty, a document starts."
    )
    contexts: Annotated[list[Context], Field(min_length=1, fail_fast=True)] | None = Field(
        None, description="Or several, each with the same continuations."
    )
    continuations: Prompts = Field(description="One or several: text or ids, as the context is.")
    stride: Annotated[int, Field(ge=1), NUMERIC] | None = Field(
        None, description="Tokens scored in each further window. The default is half the window."
    )
    detail: Literal["tokens", "words"] | None = Field(None, description="Also list the parts.")
    entropy: bool = Field(
        False, description="With `detail`, add that of each token's distribution."
    )
    correct_words: bool = Field(False, description="With words, charge each for its own end.")
    add_special_tokens: bool = Field(True, description="Give a text context the model's BOS.")
    cache_salt: Text | None = Field(
        None, max_length=1024, description="Only requests with the same salt share cached work."
    )

    @property
    def context_field(self) -> str:
        return "contexts" if self.contexts else "context"
