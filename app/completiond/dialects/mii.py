"""DeepSpeed-MII's REST route."""

import orjson
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from completiond.core.choices.events import FinishReason
from completiond.core.request.fields import Fields
from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import LOGPROB_FIELDS, Dialect, Naming, documented
from completiond.dialects.openai.rendering.render import versions_if_changed, warnings
from completiond.dialects.openai.rendering.replies import Warned, WeightVersions
from completiond.dialects.responses import JsonReply
from completiond.service.jobs.completion import CompletionJob

router = APIRouter(tags=["MII"])
_NAMING = Naming(
    {
        "prompts": "prompt",
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "return_full_text": "echo",
        "eos_token_id": "stop_token_ids",
    },
    refused=("stream", *LOGPROB_FIELDS),
)


class MiiRequest(Fields):
    max_length: int | None = Field(None, ge=1, description="Prompt and completion together.")
    top_p: float = Field(0.9, ge=0, le=1, description="The server's `defaults` may have another.")


class Generation(Warned):
    generated_text: str = Field(description="With `return_full_text`, the prompt comes first.")
    prompt_length: int = Field(description="The prompt's tokens.")
    generated_length: int = Field(description="All tokens that were sampled.")
    finish_reason: FinishReason = Field(description="Why it ended.")
    seed: int | None = Field(description="Send it back with this prompt to get this text again.")
    weight_versions: WeightVersions = None


class MiiError(BaseModel):
    message: str = Field(description="The cause.")


async def _render(job: CompletionJob) -> bytes:
    results = {
        choice.choice: {
            "generated_text": choice.text,
            "prompt_length": len(job.plan.prompts[choice.choice // job.plan.reply.n].ids),
            "generated_length": len(choice.token_ids),
            "finish_reason": choice.finish_reason,
            "seed": choice.seed,
            **versions_if_changed(job, choice),
        }
        async for choice in job.choices()
    }
    results[0] |= warnings(job)
    return orjson.dumps([results[index] for index in sorted(results)])


_EXAMPLES = {"two": {"prompts": ["DeepSpeed is", "Seattle is"], "max_new_tokens": 16}}


@router.post(
    "/mii/{name:path}",
    **documented(_NAMING.schema(MiiRequest), _EXAMPLES, list[Generation], MiiError),
)
async def generate(call: Admitted, name: str) -> Response:
    """A deployment name that is no adapter's is the served model."""
    call.ticket.path_name = name
    own = MiiRequest.parse(await call.body())
    fields, spelling = _NAMING.translate(own.model_extra or {})
    if "top_p" in own.model_fields_set or "top_p" not in call.service.settings.defaults:
        fields["top_p"] = own.top_p
    options = DialectOptions(spelling, max_tokens=-1, max_length=own.max_length)
    job = await call.complete(fields, options)
    return JsonReply(await call.wait(_render(job)), job.plan.ignored)


DIALECT = Dialect("mii", router, "/mii/", lambda error: {"message": error.message})
