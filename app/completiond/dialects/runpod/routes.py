"""The job routes under /v2/{endpoint}. An endpoint id that is no adapter's is the served model."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field

from completiond.core.errors import CompletionError, invalid
from completiond.dialects.call import Admitted, Call, OnDisconnect, client_of, service_of
from completiond.dialects.dialect import Dialect, documented, json_schema
from completiond.dialects.openai import models
from completiond.dialects.openai.rendering.render import Json, ReplyFormat
from completiond.dialects.openai.routes import jobs
from completiond.dialects.responses import JsonReply
from completiond.dialects.runpod.store import Record, Status, Store
from completiond.dialects.runpod.translate import JobRequest, list_models, translate
from completiond.service.admission.replies import Room
from completiond.service.jobs.completion import CompletionJob


async def _any_endpoint(endpoint: str) -> None:
    """Declares the path parameter."""


async def _on_endpoint(call: Admitted, endpoint: str) -> None:
    call.ticket.path_name = endpoint


_ON_ENDPOINT = [Depends(_on_endpoint)]
router = APIRouter(prefix="/v2/{endpoint}", tags=["RunPod"], dependencies=[Depends(_any_endpoint)])
router.include_router(jobs, prefix="/openai", include_in_schema=False, dependencies=_ON_ENDPOINT)
router.include_router(models.router, prefix="/openai", include_in_schema=False)


class Poll(BaseModel):
    status: Status = Field(description="The job's state.")
    stream: list[dict[str, Any]] = Field(description="The chunks since the last poll, as `output`.")
    error: str | None = Field(None, description="Why it failed.")


class JobReply(BaseModel):
    id: str = Field(description="For /status, /stream and /cancel.")
    status: Status = Field(description="The job's state.")
    delayTime: int | None = Field(None, description="Milliseconds before it began.")
    executionTime: int | None = Field(None, description="Milliseconds that it ran.")
    output: list[dict[str, Any]] | None = Field(None, description="The reply, or its chunks.")
    error: str | None = Field(None, description="Why it failed.")


class Health(BaseModel):
    jobs: dict[str, int] = Field(description="How many are in each state, or have ended in it.")
    workers: dict[str, int] = Field(description="This server, as one that is idle or running.")


class RunPodError(BaseModel):
    error: str = Field(description="The cause.")


def _store(request: Request) -> Store:
    store: Store = request.app.state.runpod
    return store


async def _start(call: Call) -> tuple[Record, list[str]]:
    """Bad input makes a failed job, as on RunPod. A bad envelope or overload is an HTTP error."""
    service, store, body = call.service, _store(call.request), await call.body()
    for name in ("webhook", "s3Config"):
        if body.get(name):
            raise invalid(name, "is not supported: this server never calls out. Poll /status.")
    envelope = JobRequest.parse(body)
    record = store.open(call.ticket.client)
    try:
        if (routed := envelope.routed()) and routed.path == "/v1/models":
            output, ignored = list_models(service, envelope, routed)
            store.append(record, [orjson.dumps(output)])
            store.end(record, "COMPLETED")
            return record, ignored
        fields, options, form = await call.offload(body, lambda: translate(service, envelope))
        job = await call.wait(service.completion(call.ticket, fields, options))
        record.job = call.owned.enter_context(job)
        # The job outlives this request, so its task takes over both it and its ticket.
        running = _run(call.owned.pop_all(), store, record, job, form, envelope.policy.timeout)
        record.task = asyncio.create_task(running)
        return record, job.plan.ignored
    except BaseException as error:
        if not isinstance(error, CompletionError) or error.status in (429, 499, 503):
            store.drop(record.id)
            raise
        store.end(record, "FAILED", error.message)
    return record, []


async def _run(
    owned: ExitStack,
    store: Store,
    record: Record,
    job: CompletionJob,
    form: ReplyFormat,
    limit_ms: float | None,
) -> None:
    try:
        with owned:
            async with asyncio.timeout(limit_ms and limit_ms / 1000):
                if job.plan.reply.stream:
                    async for chunks in form.chunks(job):
                        store.append(record, chunks)
                else:
                    store.append(record, [await form.whole(job)])
        store.end(record, "COMPLETED")
    except TimeoutError:
        store.end(record, "TIMED_OUT", "The job ran past `policy.executionTimeout`.")
    except CompletionError as error:
        store.end(record, "FAILED", error.message)
    finally:
        store.end(record, "FAILED", "The server failed on this job.")


def _summary(record: Record) -> Json:
    return {"id": record.id, "status": record.status} | (
        {"error": record.error} if record.error else {}
    )


async def _with_room(request: Request, job: str) -> AsyncIterator[Record]:
    """A reply copies the job's output, and any number of clients may ask for it at once."""
    record = _store(request).get(job, client_of(request))
    with closing(Room(service_of(request).admission.replies)) as room:
        await room.reserve(record.reported_size)
        yield record


def _report(record: Record) -> Json:
    report, now = _summary(record), record.ended or time.monotonic()
    if record.status != "IN_QUEUE":
        started = (record.job.first_output if record.job else record.started) or now
        report["delayTime"] = round(1000 * (started - record.created))
        report["executionTime"] = round(1000 * (now - started))
    if record.status == "COMPLETED":
        report["output"] = [orjson.Fragment(output) for output in record.outputs]
    return report


_EXAMPLES = {
    "prompt": {"input": {"prompt": "Hello", "sampling_params": {"max_tokens": 16, "seed": 7}}}
}
_SUBMIT_DOCS = documented(json_schema(JobRequest), _EXAMPLES, JobReply, RunPodError)
_JOB_DOCS = documented(None, {}, JobReply, RunPodError)


@router.post("/run", dependencies=_ON_ENDPOINT, **_SUBMIT_DOCS)
async def run(call: Admitted) -> Response:
    record, ignored = await _start(call)
    return JsonReply(_summary(record), ignored)


@router.post("/runsync", dependencies=_ON_ENDPOINT, **_SUBMIT_DOCS)
async def run_sync(call: Admitted, wait: int = Query(90_000, ge=0, le=300_000)) -> Response:
    """The job, which may be unfinished after `wait` milliseconds."""
    record, ignored = await _start(call)
    store = _store(call.request)

    def abandon() -> None:
        """A client that leaves now never learns the job's id, so nobody can collect it."""
        store.end(record, "CANCELLED")

    with suppress(TimeoutError):
        async with OnDisconnect(call.request, abandon):
            await asyncio.wait_for(record.done.wait(), wait / 1000)
    room = call.owned.enter_context(closing(Room(call.service.admission.replies)))
    try:
        await room.reserve(record.reported_size)
    except CompletionError:  # A 429 would lose the job's id, so the client is sent to poll.
        return JsonReply({"id": record.id, "status": "IN_PROGRESS"}, ignored)
    store.delivered(record)
    return JsonReply(_report(record), ignored)


@router.get("/status/{job}", **_JOB_DOCS)
@router.post("/status/{job}", include_in_schema=False)
async def status(request: Request, record: Annotated[Record, Depends(_with_room)]) -> Response:
    _store(request).delivered(record)
    return JsonReply(_report(record))


@router.get("/stream/{job}", **documented(None, {}, Poll, RunPodError))
@router.post("/stream/{job}", include_in_schema=False)
async def poll(request: Request, job: str) -> Response:
    """The chunks since the last poll."""
    store = _store(request)
    record = store.get(job, client_of(request))
    fresh, record.polled = record.outputs[record.polled :], len(record.outputs)
    # RunPod's SDK polls until a job has ended and there are no more chunks.
    store.delivered(record, will_ask_again=bool(fresh))
    return JsonReply(_summary(record) | {"stream": [{"output": orjson.Fragment(c)} for c in fresh]})


@router.post("/cancel/{job}", **_JOB_DOCS)
async def cancel(request: Request, job: str) -> Response:
    store = _store(request)
    record = store.get(job, client_of(request))
    store.end(record, "CANCELLED")
    store.delivered(record)
    return JsonReply(_summary(record))


@router.get("/health", **documented(None, {}, Health, RunPodError))
async def job_counts(request: Request) -> Health:
    service, store, client = service_of(request), _store(request), client_of(request)
    now = Counter(record.status for record in store.records.values() if record.client == client)
    counts = {
        "completed": store.totals[client, "COMPLETED"],
        "failed": store.totals[client, "FAILED"] + store.totals[client, "TIMED_OUT"],
        "inProgress": now["IN_PROGRESS"],
        "inQueue": now["IN_QUEUE"],
        "retried": 0,
    }
    busy = 1 if service.admission.pending else 0
    return Health(jobs=counts, workers={"idle": 1 - busy, "running": busy})


DIALECT = Dialect("runpod", router, "/v2/[^/]+/(?!openai/)", lambda error: {"error": error.message})
