"""Foreign requests give what /v1/completions gives for the same meaning."""

import openai
import pytest

from tests.support.reference import reference
from tests.support.servers import SMOL
from tests.support.wire import assert_close, events, refusal

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
COUNT = "1, 2, 3, 4,"
DIALOGUE = "User: Hi\nBot: Hello\nUser: Hi\nBot: Hello\nUser: Hi\nBot:"


def test_llm_engine(server):
    body = {
        "prompt": COUNT,
        "max_new_tokens": 12,
        "temperature": 0,
        "stop_sequences": [", 7"],
        "top_k": None,
    }
    body["return_token_log_probs"] = True
    query = f"?model_endpoint_name={SMOL}"
    output = server.post(f"/v1/llm/completions-sync{query}", **body).json()["output"]
    right = server.choice(COUNT, temperature=0, stop=", 7", logprobs=0)["logprobs"]
    assert (output["text"], output["num_prompt_tokens"], output["num_completion_tokens"]) == (
        " 5, 6",
        11,
        8,
    )
    assert [token["token"] for token in output["tokens"]] == right["tokens"]
    assert_close([token["log_prob"] for token in output["tokens"]], right["token_logprobs"])
    pieces = [
        event["output"]
        for event in events(server.post(f"/v1/llm/completions-stream{query}", **body))
    ]
    assert [piece["finished"] for piece in pieces] == [False] * 5 + [True]
    assert_close([piece["token"] for piece in pieces[:5]], output["tokens"])
    assert pieces[-1]["num_completion_tokens"] == 8


@pytest.mark.parametrize(
    ("path", "body", "key", "words"),
    [
        (
            "/v1/llm/completions-sync",
            {"prompt": "a", "max_new_tokens": 9999},
            "detail",
            "`max_new_tokens`",
        ),
        (
            "/v1/llm/completions-stream",
            {"prompt": "a", "stop_sequences": [1]},
            "detail",
            "`stop_sequences[0]`",
        ),
        ("/v1/llm/completions-sync", {"prompt": "a", "n": 2}, "detail", "`n`"),
        (
            "/mii/a/b",
            {"prompts": ["a"], "min_new_tokens": 5, "max_new_tokens": 2},
            "message",
            "`min_new_tokens` should be at most `max_new_tokens`",
        ),
        ("/mii/a", {"prompts": ["a b c"], "max_length": 3}, "message", "`max_length`"),
        ("/mii/a", {"prompts": ["a"], "eos_token_id": 10**6}, "message", "`eos_token_id`"),
        ("/mii/a", {"prompts": ["a"], "stream": True}, "message", "`stream`"),
        ("/mii/a", {"prompts": ["a"], "max_length": 9000}, "message", "`max_length`"),
        ("/v1/llm/completions-stream", {"prompt": "a", "stream": False}, "detail", "`stream`"),
        ("/mii/a", {}, "message", "`prompts`"),
    ],
)
def test_errors_name_fields_as_the_client_spelt_them(server, path, body, key, words):
    reply = server.post(path, **body)
    assert reply.status_code == 400
    assert words in reply.json()[key]


@pytest.mark.parametrize(
    "path",
    [
        "/completions",
        "/v1/engines/opt/completions",
        "/v2/engines/opt/completions",
        "/engines/opt/completions",
    ],
)
def test_metaseq_scoring_adds_a_hidden_bos_to_ids(tiny_server, tiny_model, path):
    body = {
        "prompt": [300, 310, 320],
        "max_tokens": 0,
        "min_tokens": 0,
        "temperature": 1.0,
        "top_p": 1.0,
    }
    body |= {"n": 1, "best_of": 1, "echo": True, "logprobs": 0, "seed": 1}
    logprobs = tiny_server.post(path, **body).json()["choices"][0]["logprobs"]
    assert_close(
        logprobs["token_logprobs"], [None, *reference(tiny_model).scores([1, 300, 310, 320])[1:]]
    )
    assert (logprobs["top_logprobs"], logprobs["finish_reason"]) == (None, "length")


def test_metaseq_generation(server, tiny_server):
    fields = {"prompt": COUNT, "max_tokens": 3, "logit_bias": {"5000": 100}}
    logprobs = server.post("/completions", logprobs=2, **fields).json()["choices"][0]["logprobs"]
    assert logprobs["text_offset"][0] == 0
    assert [len(top) for top in logprobs["top_logprobs"]] == [2, 2, 2]
    assert (
        refusal(server.post("/completions", prompt="a", alpha_presence=9))["param"]
        == "alpha_presence"
    )
    filled = tiny_server.post("/completions", prompt=[300] * 1000, ignore_eos=True).json()
    assert filled["usage"]["total_tokens"] == 1024
    assert len(filled["choices"][0]["logprobs"]["token_logprobs"]) == 23


def test_the_openai_sdk_without_v1(server):
    with openai.OpenAI(base_url=server.url, api_key="none") as client:
        stream = client.completions.create(
            model=SMOL, prompt=COUNT, temperature=0, stop=", 7", stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in stream) == " 5, 6"


def test_mii(server, smol):
    body = {"prompts": [DIALOGUE, COUNT], "do_sample": False, "stop": ["User:"], "max_length": 40}
    chat, count = server.post("/mii/org/deployment", **body).json()
    assert (chat["generated_text"], chat["finish_reason"]) == (" Hello\n", "stop")
    assert (count["prompt_length"], count["generated_length"], count["finish_reason"]) == (
        11,
        29,
        "length",
    )
    for eos in (smol.encode("7")[0], smol.encode("9") + smol.encode("7")):
        (ended,) = server.post(
            "/mii/a", prompts=COUNT, do_sample=False, eos_token_id=eos, return_full_text=True
        ).json()
        assert ended["generated_text"] == COUNT + " 5, 6, "
    (sampled,) = server.post("/mii/a", prompts=["Once"], max_new_tokens=10).json()
    assert (
        sampled["generated_text"]
        == server.choice("Once", max_tokens=10, top_p=0.9, seed=sampled["seed"])["text"]
    )
    for field in ("temperature", "top_p", "top_k"):
        refused = server.post("/mii/a", prompts="a", do_sample=False, **{field: -5})
        assert refused.json()["message"].startswith(f"`{field}`")
    assert server.http.get("/healthz").status_code == 200


def test_sillytavern(server):
    body = {
        "prompt": DIALOGUE,
        "stream": True,
        "logprobs": 10,
        "top_k": -1,
        "temperature": 0.7,
        "seed": 2,
    }
    body |= {"stop": [f"\nName{number}:" for number in range(40)] + ["\nUser:"], "logit_bias": {}}
    body |= {
        "rep_pen": 1.1,
        "banned_strings": [],
        "max_new_tokens": 16,
        "sampler_priority": ["top_k"],
    }
    *chunks, _ = events(server.post(**body))
    assert not any({"error", "message", "detail"} & chunk.keys() for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["text"]]
    assert choices
    assert all(choice["text"] in choice["logprobs"]["top_logprobs"][0] for choice in choices)


def test_mikupad(server):
    samplers = {"mirostat": 0, "tfs_z": 1, "top_a": 0, "min_keep": 1, "penalize_nl": False}
    reply = server.complete(COUNT, logprobs=10, temperature=0, stop=[], **samplers)
    assert "".join(reply["choices"][0]["logprobs"]["tokens"]) == reply["choices"][0]["text"]
    assert "warnings" not in reply


def test_continue_sends_markers_as_text(server, smol):
    prompt = "<file_sep>def add(a, b):\n<|im_start|>"
    choice = server.choice(
        prompt, max_tokens=2, temperature=0.01, stop=["<file_sep>"], return_token_ids=True
    )
    ids = choice["prompt_token_ids"]
    assert [ids[0], ids[-1]] == smol.tokenizer.convert_tokens_to_ids(["<file_sep>", "<|im_start|>"])


@pytest.mark.parametrize(
    "field",
    [{"prompt_logprobs": 1}, {"logprob_token_ids": [5]}, {"return_tokens_as_token_ids": True}],
)
def test_logprobs_that_a_reply_has_no_room_for_are_refused(server, field):
    name = f"`{next(iter(field))}`"
    assert name in server.post("/mii/a", prompts="a", **field).json()["message"]
    assert name in server.post("/v1/llm/completions-sync", prompt="a", **field).json()["detail"]
