"""/distributions, which `completiond compare` calls. It is private, and may change in a release."""

from fastapi import APIRouter, Response

from completiond.dialects.call import Admitted
from completiond.dialects.responses import JsonReply

router = APIRouter(include_in_schema=False)


class _Floats(JsonReply):
    media_type = "application/octet-stream"


@router.get("/distributions")
async def describe(call: Admitted) -> Response:
    """What a client needs to cut a text into requests, and to tell two tokenizers apart."""
    model = call.service.model
    tokenizer = model.files.tokenizer
    facts = {
        "bos": tokenizer.bos,
        "document_start": tokenizer.document_start,
        "window": model.limits.window_for_entropy,
        "max_logprobs": call.service.settings.max_logprob_entries,
        "vocabulary": tokenizer.vocabulary.labels,
    }
    reply = JsonReply(facts)
    await call.ticket.room.reserve(len(reply.body))
    return reply


@router.post("/distributions")
async def distributions(call: Admitted) -> Response:
    job = await call.wait(call.service.distributions(call.ticket, await call.body()))
    call.start(job)
    reply = _Floats(await call.wait(job.result()))
    reply.headers["X-System-Fingerprint"] = job.fingerprint
    return reply
