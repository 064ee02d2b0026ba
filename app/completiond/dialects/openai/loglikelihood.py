"""POST /v1/loglikelihood. It is our own route, in the manner of OpenAI's."""

import math
from itertools import pairwise

import numpy as np
import orjson
from fastapi import APIRouter, Response

from completiond.core.loglikelihood.boundary import Continuation
from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.loglikelihood.words import first_tokens
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.render import Json, head, usage, warnings
from completiond.dialects.openai.replies import ErrorReply, Loglikelihood
from completiond.dialects.responses import JsonReply
from completiond.service.loglikelihood import LoglikelihoodJob, Scored
from completiond.service.offload import offload

router = APIRouter()
_LARGEST_EXPONENT = 700
"""JSON has no infinity, so a perplexity stops at e to this power."""
_EXAMPLES = {
    "choose": {"context": "The capital of France is", "continuations": [" Paris", " Rome"]},
    "document": {"continuations": "The man turned on the faucet.", "detail": "words"},
}


@router.post(
    "/v1/loglikelihood",
    **documented(json_schema(LoglikelihoodRequest), _EXAMPLES, Loglikelihood, ErrorReply),
)
async def create_loglikelihood(call: Admitted) -> Response:
    """Score continuations of a context, or whole documents of any length."""
    job = await call.wait(call.service.loglikelihood(call.ticket, await call.body()))
    call.start(job)
    return JsonReply(await call.wait(render(job)), job.plan.ignored)


async def render(job: LoglikelihoodJob) -> bytes:
    results, split = await job.results(), job.plan.split

    def serialise() -> bytes:
        totals = np.array([each.logprobs.sum(dtype=np.float64) for each in results])
        shares = np.exp(totals - np.logaddexp.reduce(totals)).tolist()
        data = []
        for index, (given, scored) in enumerate(zip(split.continuations, results, strict=True)):
            logprob, count = float(totals[index]), len(given.ids)
            size = len(given.text.encode()) - given.unscored
            row = {
                "index": index,
                "logprob": logprob,
                "token_count": count,
                "is_greedy": scored.is_greedy,
                "perplexity": math.exp(min(-logprob / count, _LARGEST_EXPONENT)),
                "bits_per_byte": -logprob / math.log(2) / max(size, 1),
                "probability": shares[index],
            }
            data.append(row | _detail(job, given, scored))
        reply = {"overlap": split.overlap, "data": data, "usage": usage(job, 0)}
        return orjson.dumps(head(job, "ll", "loglikelihood") | reply | warnings(job))

    listed = [each.ids for each in split.continuations if job.plan.detail]
    return await offload(listed, serialise)


def _detail(job: LoglikelihoodJob, given: Continuation, scored: Scored) -> Json:
    """Offsets count from the start of the context, as `text_offset` does from the prompt's."""
    if not job.plan.detail:
        return {}
    base, labels = job.plan.split.context_chars, job.vocabulary.labels
    logprobs = scored.logprobs.tolist()
    if job.plan.detail == "tokens":
        firsts = list(range(len(logprobs)))
        listed = zip(given.ids, logprobs, given.offsets, scored.ranks.tolist(), strict=True)
        parts: list[Json] = [
            {"token": labels[id_], "id": id_, "logprob": value, "offset": base + at, "rank": rank}
            for id_, value, at, rank in listed
        ]
    else:
        firsts = list(first_tokens(given.text, given.offsets))
        starts = [*given.offsets, len(given.text)]
        parts = [
            {
                "word": given.text[starts[first] : starts[end]],
                "logprob": math.fsum(logprobs[first:end]),
                "offset": base + starts[first],
            }
            for first, end in pairwise([*firsts, len(logprobs)])
        ]
    detail: Json = {job.plan.detail: parts}
    entropies, boundaries = scored.summaries.T.tolist()
    if job.plan.entropy:
        for part, first in zip(parts, firsts, strict=True):
            part["entropy"] = entropies[first]
    if job.plan.correct_words:
        for part, (first, end) in zip(parts, pairwise([*firsts, len(logprobs)]), strict=True):
            # The tokenizer charges a word for the end of the one before, and not for its own.
            is_spaced = job.vocabulary.bytes[given.ids[first]].startswith(b" ")
            before = boundaries[first] if is_spaced else 0
            part["corrected_logprob"] = part["logprob"] + boundaries[end] - before
        detail["corrected_logprob"] = math.fsum(part["corrected_logprob"] for part in parts)
    return detail
