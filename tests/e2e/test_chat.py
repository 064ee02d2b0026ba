import openai
import pytest

from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.wire import assert_close, refusal

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def instruct(engine):
    with run_server(engine, INSTRUCT, max_model_len=512) as server:
        yield server


@pytest.fixture(scope="module")
def chat(instruct):
    with openai.OpenAI(base_url=f"{instruct.url}/v1", api_key="none") as client:
        yield lambda **fields: client.chat.completions.create(
            model=INSTRUCT, **{"messages": QUESTION} | fields
        )


def test_the_answer_and_its_logprobs_equal_transformers(chat):
    right = reference(INSTRUCT)
    ids = right.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    *answer, eos = right.greedy(ids, 40)
    assert eos == right.tokenizer.eos_token_id
    reply = chat(temperature=0, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == right.tokenizer.decode(answer)
    assert "Paris" in choice.message.content
    entries = choice.logprobs.content
    assert_close([entry.logprob for entry in entries], right.scores(ids + answer)[len(ids) - 1 :])
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(len(entry.top_logprobs) == 2 for entry in entries)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(answer) + 1)


def test_a_seeded_stream_equals_the_whole_reply(chat):
    fields = {"seed": 3, "max_completion_tokens": 12, "temperature": 1.3}
    whole = chat(**fields).choices[0]
    pieces = [chunk.choices[0] for chunk in chat(stream=True, **fields)]
    assert [piece.delta.role for piece in pieces] == ["assistant", *[None] * (len(pieces) - 1)]
    assert "".join(piece.delta.content for piece in pieces) == whole.message.content
    assert (pieces[-1].finish_reason, whole.seed) == (whole.finish_reason, 3)
    assert pieces[-1].delta.content == ""


def test_stops_and_text_parts(chat):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    choice = chat(messages=parts, temperature=0, stop=" France is").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of", "stop")


def test_constrained_chat(chat):
    assert chat(extra_body={"guided_choice": ["Lyon"]}).choices[0].message.content == "Lyon"


@pytest.mark.parametrize(
    "given",
    [{"messages": QUESTION}, {"prompt": QUESTION[0]["content"], "apply_chat_template": True}],
)
def test_runpod_jobs_use_the_template(instruct, chat, given):
    job = instruct.post(
        "/v2/any/runsync", input=given | {"sampling_params": {"temperature": 0}}
    ).json()
    assert job["output"][0]["choices"][0]["tokens"] == [
        chat(temperature=0).choices[0].message.content
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "`tools`"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url",
        ),
        ({"messages": [{"role": "user", "content": 4}]}, "`messages[0].content`"),
        ({"messages": [{"role": "function", "content": "4"}]}, "`messages[0].role`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "`messages[0].tool_calls"),
        ({"max_completion_tokens": 9999}, "`max_completion_tokens`"),
        ({"top_logprobs": 3}, "`top_logprobs`"),
        ({"echo": True}, "`echo`"),
    ],
)
def test_refusals_name_their_cause(instruct, fields, named):
    assert (
        named
        in refusal(instruct.post("/v1/chat/completions", **{"messages": QUESTION} | fields))[
            "message"
        ]
    )


def test_a_template_with_a_bos_gives_one_bos(tiny_server):
    reply = tiny_server.post(
        "/v1/chat/completions", messages=QUESTION, max_tokens=1, return_token_ids=True
    )
    ids = reply.json()["choices"][0]["prompt_token_ids"]
    assert (ids[0], ids.count(1)) == (1, 1)


def test_replies_have_the_keys_that_openais_schema_requires(instruct):
    reply = instruct.post("/v1/chat/completions", messages=QUESTION, max_tokens=1, logprobs=True)
    (choice,) = reply.json()["choices"]
    assert choice["message"].keys() == {"role", "content", "refusal"}
    assert choice["logprobs"].keys() == {"content", "refusal"}


def test_a_base_model_points_to_completions(server):
    assert (
        "/v1/completions"
        in refusal(server.post("/v1/chat/completions", messages=QUESTION))["message"]
    )
