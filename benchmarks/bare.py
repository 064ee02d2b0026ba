"""The least that an SSE server can do: send a prebuilt chunk for each token."""

import asyncio
import sys
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, Request
from sse_starlette import EventSourceResponse

CHUNK = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1,'
    b'"model":"HuggingFaceTB/SmolLM2-135M","system_fingerprint":"fp_0123456789ab","choices":[{'
    b'"text":" word","index":0,"logprobs":null,"finish_reason":null,"stop_reason":null,"seed":1}]}'
    b"\n\n"
)
app = FastAPI()


@app.get("/health")
async def health() -> None:
    pass


@app.post("/v1/completions")
async def complete(request: Request) -> EventSourceResponse:
    count = (await request.json())["max_tokens"]

    async def chunks() -> AsyncIterator[bytes]:
        for _ in range(count):
            await asyncio.sleep(0)  # As the scripted engine does, so that streams interleave.
            yield CHUNK

    return EventSourceResponse(chunks(), sep="\n")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), access_log=False)
