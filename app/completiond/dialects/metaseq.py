"""metaseq's routes. Replies stay valid for the OpenAI SDK, which lands here without /v1."""

from fastapi import APIRouter, Response

from completiond.core.choices.events import Delta
from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import Dialect, Naming, documented
from completiond.dialects.openai.completions import EVENTS, respond
from completiond.dialects.openai.rendering.logprobs import TopLogprobs
from completiond.dialects.openai.rendering.render import Json, ReplyFormat, error_body, text_choice
from completiond.dialects.openai.rendering.replies import Completion, ErrorReply
from completiond.service.jobs.completion import CompletionJob

router = APIRouter(tags=["metaseq"])
_NAMING = Naming({"alpha_presence": "presence_penalty", "alpha_frequency": "frequency_penalty"})
_EXAMPLES = {"score": {"prompt": [40, 41, 42], "max_tokens": 0, "echo": True, "logprobs": 0}}
_DOCS = documented(_NAMING.schema(), _EXAMPLES, Completion, ErrorReply, EVENTS)


def _choice(job: CompletionJob, delta: Delta) -> Json:
    choice = text_choice(job, delta, TopLogprobs.NOTHING_MORE)
    if choice["logprobs"]:
        choice["logprobs"]["finish_reason"] = delta.finish_reason
    return choice


@router.post("/completions", **_DOCS)
async def complete(call: Admitted) -> Response:
    """Token scores always come back, and `max_tokens` defaults to the rest of the window."""
    fields, spelling = _NAMING.translate(await call.body())
    options = DialectOptions(spelling, max_tokens=-1, bos_before_ids=True, offsets_from_zero=True)
    job = await call.complete({"logprobs": 0} | fields, options)
    return await respond(call, job, ReplyFormat(_choice))


@router.post("/v1/engines/{name:path}/completions", **_DOCS)
@router.post("/v2/engines/{name:path}/completions", include_in_schema=False)
@router.post("/engines/{name:path}/completions", include_in_schema=False)
async def complete_on_engine(call: Admitted, name: str) -> Response:
    """The same. An engine name that is no adapter's is the served model."""
    call.ticket.path_name = name
    return await complete(call)


DIALECT = Dialect("metaseq", router, "(/v[12])?/engines/.+/completions$", error_body)
