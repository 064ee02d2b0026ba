"""POST /v1/completions. Its fields are our own, so there is nothing to translate."""

from fastapi import APIRouter, Request, Response

from completiond.dialects import call
from completiond.dialects.dialect import Naming, documented
from completiond.dialects.openai.render import Shape, error_body
from completiond.dialects.openai.replies import Completion, ErrorReply
from completiond.service.job import Job

router = APIRouter()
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
async def create_completion(request: Request) -> Response:
    """Continue or score one or more prompts."""
    job = await call.submit(request, await call.read_body(request))
    return await respond(request, job, Shape())


async def respond(request: Request, job: Job, shape: Shape) -> Response:
    if job.plan.request.stream:
        return call.stream(request, job, shape.chunks(job), error_body, b"data: [DONE]\n\n")
    limit = call.service_of(request).settings.max_reply_bytes
    return await call.reply(request, job, shape.whole(job, limit))
