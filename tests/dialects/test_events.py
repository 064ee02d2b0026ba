"""How streams are cut into events."""

import json

import pytest

from tests.support.scripted import scripted_server
from tests.support.wire import events

BREAKS = "one\u2028two\u2029three\x85four"
MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    with scripted_server(chat_template=template) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "body", "text"),
    [
        ("/v1/completions", {"prompt": ""}, lambda chunk: chunk["choices"][0]["text"]),
        ("/completions", {"prompt": ""}, lambda chunk: chunk["choices"][0]["text"]),
        ("/v1/llm/completions-stream", {"prompt": ""}, lambda chunk: chunk["output"]["text"]),
        (
            "/v1/chat/completions",
            {"messages": MESSAGES},
            lambda chunk: chunk["choices"][0]["delta"]["content"],
        ),
    ],
)
def test_no_character_cuts_an_event_into_lines(chatting, path, body, text):
    ids = chatting.engine.script = chatting.post("/tokenize", prompt=BREAKS).json()["tokens"]
    reply = chatting.post(path, **body, stream=True, max_tokens=len(ids))
    lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
    assert "".join(text(json.loads(line[6:])) for line in lines) == BREAKS


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(
    "ending",
    [{"max_tokens": 3}, {"max_tokens": 0}, {"stop": "ree"}, {"stop": "one"}, {}],
    ids=["length", "nothing", "inside a token", "at once", "EOS"],
)
def test_a_chat_finishes_in_a_chunk_of_its_own_and_folds_to_the_whole(chatting, ending, logprobs):
    chatting.engine.script = chatting.post("/tokenize", prompt="one two three").json()["tokens"] + [
        0
    ]
    fields = {"messages": MESSAGES, "seed": 1, "logprobs": logprobs, "return_token_ids": True}
    whole = chatting.post("/v1/chat/completions", **fields, **ending).json()
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    *chunks, _ = events(chatting.post("/v1/chat/completions", **fields, **ending, **options))
    (choice,), pieces = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    *before, last = pieces

    assert last["delta"] == {"content": ""}
    assert before[0]["delta"]["role"] == "assistant"
    for name in ("finish_reason", "stop_reason"):
        assert [piece[name] for piece in pieces] == [None] * len(before) + [choice[name]]
    assert "".join(piece["delta"]["content"] for piece in before) == choice["message"]["content"]
    assert [token for piece in pieces for token in piece["token_ids"]] == choice["token_ids"]
    assert chunks[-1]["usage"] == whole["usage"]
    if logprobs:
        entries = [entry for piece in before for entry in piece["logprobs"]["content"]]
        assert (entries, last["logprobs"]["content"]) == (choice["logprobs"]["content"], [])


def test_long_echoes_each_arrive_once(chatting):
    prompt = " international" * 2000
    *chunks, _ = events(chatting.post(prompt=prompt, echo=True, max_tokens=0, n=5, stream=True))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == [prompt] * 5
