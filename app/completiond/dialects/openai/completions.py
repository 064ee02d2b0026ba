"""POST /v1/completions. Its fields are our own, so there is nothing to translate."""

from fastapi import APIRouter, Response

from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted, Call
from completiond.dialects.dialect import Naming, documented
from completiond.dialects.openai.rendering.render import ReplyFormat, error_body
from completiond.dialects.openai.rendering.replies import Completion, ErrorReply
from completiond.dialects.openai.rendering.vllm_format import as_configured
from completiond.dialects.responses import EventStream, JsonReply
from completiond.service.jobs.completion import CompletionJob

router = APIRouter()
OPTIONS, FORMAT = DialectOptions(), ReplyFormat()
EVENTS = "With `stream`: one chunk an event, each with one choice, and then [DONE]."
_EXAMPLES = {
    "generate": {"prompt": "Once upon a time", "max_tokens": 24, "seed": 7, "stop": ["\n"]},
    "score": {
        "prompt": "The man turned on the faucet.",
        "echo": True,
        "max_tokens": 0,
        "logprobs": 1,
    },
    "stream": {"prompt": "1, 2, 3,", "temperature": 0, "stream": True},
}


@router.post(
    "/v1/completions", **documented(Naming({}).schema(), _EXAMPLES, Completion, ErrorReply, EVENTS)
)
async def create_completion(call: Admitted) -> Response:
    """Continue or score one or more prompts."""
    options, form = as_configured(call.service.settings, OPTIONS, FORMAT)
    return await respond(call, await call.complete(await call.body(), options), form)


async def respond(call: Call, job: CompletionJob, form: ReplyFormat) -> Response:
    if job.plan.reply.stream:
        return EventStream(form.chunks(job), error_body, job.plan.ignored, b"data: [DONE]\n\n")
    return JsonReply(await call.wait(form.whole(job)), job.plan.ignored)
