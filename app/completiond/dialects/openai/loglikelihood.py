"""POST /v1/loglikelihood. It is our own route, in the manner of OpenAI's."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter, Response

from completiond.core.errors import CompletionError, invalid
from completiond.core.loglikelihood.boundary import Continuation, Split
from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.loglikelihood.units import bits, perplexity
from completiond.core.loglikelihood.words import first_tokens
from completiond.core.planning.prompts import check_chars
from completiond.core.request.completion import CompletionRequest
from completiond.core.request.options import DialectOptions
from completiond.core.request.spellings import rename
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import Naming, documented, json_schema
from completiond.dialects.openai.conversation import Conversation
from completiond.dialects.openai.rendering.render import Json, head, usage, warnings
from completiond.dialects.openai.rendering.replies import ErrorReply, Loglikelihood
from completiond.dialects.responses import JsonReply
from completiond.service.admission.offload import checkpoint, offload
from completiond.service.admission.tickets import Ticket
from completiond.service.jobs.loglikelihood import LoglikelihoodJob, Scored
from completiond.service.service import Service

router = APIRouter()
_HARMLESS = (
    *("max_tokens", "temperature", "seed", "echo", "logprobs"),
    *("user", "session_id", "request_id"),
)
"""Fields of a completion that a scoring client may well send, and that could change no score."""
_GENERATION = Naming(
    {}, CompletionRequest.model_fields.keys() - {*LoglikelihoodRequest.model_fields, *_HARMLESS}
)
_EXAMPLES = {
    "choose": {"context": "The capital of France is", "continuations": [" Paris", " Rome"]},
    "document": {"continuations": "The man turned on the faucet.", "detail": "words"},
}


def without_generation_fields(body: Mapping[str, Any]) -> Json:
    """One that is turned on is refused, since its sender expects other scores than we give."""
    return _GENERATION.translate(rename(body).fields)[0]


def _translate(service: Service, body: Mapping[str, Any]) -> tuple[Json, DialectOptions]:
    """Conversations become the text of their prompts."""
    chat = {name: body[name] for name in Conversation.model_fields if body.get(name) is not None}
    rest = without_generation_fields({n: value for n, value in body.items() if n not in chat})
    if "messages" in chat:
        if other := next((name for name in ("context", "contexts") if rest.get(name)), None):
            raise invalid("messages", f"cannot be combined with `{other}`.")
        context, unknown = _rendered(service, chat, rest)
        rest["context"], options = context, DialectOptions({"context": "messages"}, unknown)
    elif isinstance(given := rest.get("contexts"), list) and any(map(_has_messages, given)):
        rest["contexts"], unknown = _each_rendered(service, given, chat, rest)
        options = DialectOptions(unknown=unknown)
    elif name := next((name for name, value in chat.items() if value), None):
        raise invalid(name, "needs `messages`, or lists of messages as `contexts`.")
    else:
        return rest, DialectOptions()
    # The template decides whether there is a BOS.
    return {"add_special_tokens": False} | rest, options


def _has_messages(context: object) -> bool:
    return isinstance(context, list) and bool(context) and isinstance(context[0], dict)


def _rendered(
    service: Service, chat: Json, rest: Json
) -> tuple[str | list[int], Iterator[tuple[str, str]]]:
    """A conversation in the form that the continuations have, and its unknown fields."""
    conversation = Conversation.parse(chat)
    text = conversation.as_fields(service)["prompt"]
    unknown = chain(conversation.unused(service), conversation.unknown_within())
    match rest.get("continuations"):
        case [int() | list(), *_]:
            check_chars("messages", text, service.settings)
            return service.model.files.tokenizer.encode(text).ids, unknown
    return text, unknown


def _each_rendered(
    service: Service, given: list[object], chat: Json, rest: Json
) -> tuple[list[str | list[int]], Iterator[tuple[str, str]]]:
    if len(given) > (most := service.settings.max_prompts):
        raise invalid("contexts", f"is limited to {most}; got {len(given)}.")
    contexts, unknown, room = [], [], 4 * service.settings.max_prompt_chars
    for number, messages in enumerate(given):
        checkpoint()
        try:
            context, more = _rendered(service, chat | {"messages": messages}, rest)
        except CompletionError as error:
            message = error.message.replace("`messages", f"`contexts[{number}]")
            param = "contexts" if message != error.message else error.param
            raise CompletionError(message, param=param) from None
        contexts.append(context)
        unknown.append(more)
        if (room := room - len(context)) < 0:
            break  # Planning refuses these as too long, so the others need not be rendered.
    return contexts, chain.from_iterable(unknown)


async def prepare(service: Service, ticket: Ticket, body: Mapping[str, Any]) -> LoglikelihoodJob:
    fields, options = await ticket.run(offload(body, lambda: _translate(service, body)))
    return await service.loglikelihood(ticket, fields, options)


def _schema() -> Json:
    schema, chat = json_schema(LoglikelihoodRequest), json_schema(Conversation)["properties"]
    del chat["chat_template"]
    schema["properties"] |= chat
    schema["properties"]["contexts"]["anyOf"].append({"type": "array", "items": chat["messages"]})
    return schema


@router.post("/v1/loglikelihood", **documented(_schema(), _EXAMPLES, Loglikelihood, ErrorReply))
async def create_loglikelihood(call: Admitted) -> Response:
    """Score continuations of one or many contexts, or whole documents of any length."""
    job = await call.wait(prepare(call.service, call.ticket, await call.body()))
    call.start(job)
    return JsonReply(await call.wait(render(job)), job.plan.ignored)


async def render(job: LoglikelihoodJob) -> bytes:
    results, plan = await job.results(), job.plan
    splits = [each.split for each in plan.contexts]

    def serialise() -> bytes:
        data = []
        for number, (split, scored) in enumerate(zip(splits, results, strict=True)):
            own = {"context": number, "overlap": split.overlap} if plan.numbers_contexts else {}
            data += [own | row for row in _rows(job, split, scored)]
        overlap = None if plan.numbers_contexts else splits[0].overlap
        reply = {"overlap": overlap, "data": data, "usage": usage(job, 0)}
        return orjson.dumps(head(job, "ll", "loglikelihood") | reply | warnings(job))

    listed = [row.ids if plan.detail else None for each in splits for row in each.continuations]
    return await offload(listed, serialise)


def _rows(job: LoglikelihoodJob, split: Split, results: list[Scored]) -> Iterator[Json]:
    totals = np.array([each.logprobs.sum(dtype=np.float64) for each in results])
    shares = np.exp(totals - np.logaddexp.reduce(totals)).tolist()
    for index, (given, scored) in enumerate(zip(split.continuations, results, strict=True)):
        logprob, count = float(totals[index]), len(given.ids)
        size = len(given.text.encode()) - given.unscored
        yield {
            "index": index,
            "logprob": logprob,
            "token_count": count,
            "is_greedy": scored.is_greedy,
            "perplexity": perplexity(logprob, count),
            "bits_per_byte": bits(logprob) / max(size, 1),
            "probability": shares[index],
        } | _detail(job, split, given, scored)


def _detail(job: LoglikelihoodJob, split: Split, given: Continuation, scored: Scored) -> Json:
    """Offsets count from the start of the context, as `text_offset` does from the prompt's."""
    if not job.plan.detail:
        return {}
    base, labels = split.context_chars, job.vocabulary.labels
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
    entropies, boundaries = scored.entropy_and_boundary.T.tolist()
    if job.plan.entropy:
        for part, first in zip(parts, firsts, strict=True):
            part["entropy"] = entropies[first]
    if job.plan.correct_words:
        borders = _borders(job, split, given, firsts, boundaries, logprobs[0])
        for part, (before, after) in zip(parts, pairwise(borders), strict=True):
            part["corrected_logprob"] = part["logprob"] + after - before
        detail["corrected_logprob"] = math.fsum(part["corrected_logprob"] for part in parts)
    return detail


def _borders(
    job: LoglikelihoodJob,
    split: Split,
    given: Continuation,
    firsts: list[int],
    boundaries: list[float],
    first_logprob: float,
) -> list[float]:
    """Before each word and after the last, the part of a logprob that belongs to the word before.

    A token that begins with a space also pays for the end of the word before it. Others do not.
    """
    tokenizer = job.tokenizer

    def ends_a_word(token: int) -> bool:
        return tokenizer.vocabulary.bytes[token].startswith(b" ") or token in tokenizer.eos_ids

    borders = [boundaries[first] if ends_a_word(given.ids[first]) else 0 for first in firsts]
    if split.context == tokenizer.document_start and not ends_a_word(given.ids[0]):
        # A first word competes only with those that have no space either, and with an empty text.
        unspaced = job.empty_document - math.expm1(boundaries[0])
        borders[0] = max(math.log(unspaced), first_logprob) if unspaced > 0 else first_logprob
    return [*borders, boundaries[-1]]
