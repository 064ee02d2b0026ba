"""The same generated requests to `vllm serve` and to us with `vllm_replies`.

Each difference that is passed over here is in docs/reference/compatibility.md.
"""

import random
import socket
from contextlib import suppress

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.servers import FORKED, SMOL, Client, run_server, started, wait_for
from tests.support.tiny import save_tiny_model
from tests.support.wire import assert_close, events

pytestmark = pytest.mark.vllm
WORDS = ["The", " man", " turned", " on", " the", " faucet", ".", ",", "\n", " 12", " and", "ing"]
TEMPLATE = (
    "{{ heading }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OWN = {
    "id",
    "created",
    "system_fingerprint",
    "seed",
    "sampled_logprobs",
    "top_token_ids",
    "prompt_tokens_details",
}
"""What only we send, or what differs between any two replies."""


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def both(tokenizer, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer, vocab_size=len(tokenizer))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*FORKED, "vllm.entrypoints.openai.api_server", "--model", folder]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 128".split()
    command += ["--enforce-eager", "--block-size", "32", "--served-model-name", "tiny"]
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    settings = {"served_name": "tiny", "vllm_replies": True, "max_model_len": 128}
    peer = Client(f"http://127.0.0.1:{port}")

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return peer.http.get("/health").status_code == 200

    with (
        peer.http,
        started(command, local) as (process, _),
        run_server("vllm", folder, **settings) as ours,
    ):
        wait_for(ready, 900)
        yield ours, peer


def text(draws):
    return "".join(draws.choices(WORDS, k=draws.randint(1, 12)))


def some(draws, options, chance=0.25):
    return {
        name: draws.choice(values) for name, values in options.items() if draws.random() < chance
    }


def sampling(draws, tokenizer):
    """A few tokens are favoured, so that stops and penalties have something to act on."""
    ids = tokenizer("".join(WORDS)).input_ids
    fields = {"max_tokens": draws.randint(1, 8), "temperature": 0}
    fields["logit_bias"] = {token: draws.uniform(9, 14) for token in [0, *ids]}
    if draws.random() < 0.4:
        fields |= {"temperature": draws.uniform(0.3, 1.5), "seed": draws.getrandbits(31)}
        fields |= some(draws, {"top_p": [0.5, 0.9], "top_k": [3, -1], "min_p": [0.1]})
    elif draws.random() < 0.25:
        fields |= {"n": 2, "temperature": 1, "top_k": 1}
    return fields | some(
        draws,
        {
            "stop": [" the", [".", "man"], ["n t"]],
            "stop_token_ids": [ids[1:3]],
            "include_stop_str_in_output": [True],
            "ignore_eos": [True],
            "skip_special_tokens": [False],
            "presence_penalty": [1.5],
            "frequency_penalty": [-0.5, 2],
            "repetition_penalty": [1.4],
            "allowed_token_ids": [ids[:6]],
            "bad_words": [["man", " on the"]],
            "repetition_detection": [{"max_pattern_size": 2, "min_count": 2}],
            "return_token_ids": [True],
            "return_tokens_as_token_ids": [True],
            "prompt_logprobs": [0, 2],
        },
        0.2,
    )


def completion(draws, tokenizer):
    prompts = [text(draws) for _ in range(draws.choice([1, 1, 2]))]
    body = sampling(draws, tokenizer)
    body["prompt"] = tokenizer(prompts).input_ids if draws.random() < 0.4 else prompts
    body |= some(draws, {"logprobs": [0, 1, 5], "echo": [True]}, 0.5)
    body |= some(draws, {"truncate_prompt_tokens": [3], "truncation_side": ["left", "right"]})
    if body.get("echo"):
        # vLLM then drops the prompt's text, echoes what it cut, or mixes up the two widths.
        for name in ("return_token_ids", "truncate_prompt_tokens", "prompt_logprobs"):
            body.pop(name, None)
    elif "logprobs" in body:
        body |= some(draws, {"logprob_token_ids": [[30, 555, 260]]})
    return body


def conversation(draws):
    roles = ["system", "user", "assistant"][: draws.randint(2, 3)]
    body = {"messages": [{"role": role, "content": "So " + text(draws) + "!"} for role in roles]}
    body |= some(draws, {"chat_template_kwargs": [{"heading": "Notes\n"}]}, 0.5)
    if draws.random() < 0.5:
        body |= {"add_generation_prompt": False, "continue_final_message": draws.random() < 0.5}
    return body


def comparable(value, body):
    if isinstance(value, list):
        return [comparable(item, body) for item in value]
    if not isinstance(value, dict):
        return value
    if "text_offset" in value:
        # vLLM adds up the lengths of labels, which are not the text for a special or numbered one.
        odd = body.get("return_tokens_as_token_ids") or "<|endoftext|>" in value["tokens"]
        firsts = [top and next(iter(top)) for top in value["top_logprobs"]]
        value = value | {"firsts": firsts} | ({"text_offset": None} if odd else {})
    if "rank" in value and value["rank"] > 100:
        return value | {"rank": pytest.approx(value["rank"], rel=0.002)}
    return {
        name: comparable(item, body)
        for name, item in value.items()
        if name not in OWN | {"warnings"}
    }


def differences(both, path, bodies, view=lambda reply: reply):
    found = []
    for body in bodies:
        ours, theirs = (server.post(path, model="tiny", **body) for server in both)
        assert (ours.status_code, theirs.status_code) == (200, 200), (body, ours.text, theirs.text)
        assert "X-Ignored-Parameters" not in ours.headers
        got, expected = (
            comparable(view(events(each) if body.get("stream") else each.json()), body)
            for each in (ours, theirs)
        )
        try:
            assert_close(got, expected)
        except AssertionError as error:
            if "bytes:" not in ours.text:  # vLLM shows part of a character as U+FFFD or nothing.
                found.append((str(error)[:300], body, got, expected))
    return found


def test_completions(both, tokenizer):
    draws = random.Random(1)
    assert (
        differences(both, "/v1/completions", [completion(draws, tokenizer) for _ in range(80)])
        == []
    )


def test_streams(both, tokenizer):
    def joined(chunks):
        *chunks, totals, _ = chunks
        assert "usage" in totals, totals
        choices = {}
        for chunk in chunks:
            (piece,) = chunk["choices"]
            whole = choices.setdefault(piece["index"], {"text": "", "token_ids": []})
            whole["text"] += piece["text"]
            whole["token_ids"] += piece.get("token_ids") or []
            whole["ending"] = [piece.get("finish_reason"), piece.get("stop_reason")]
            for name in ("tokens", "token_logprobs", "top_logprobs"):
                whole[name] = whole.get(name, []) + (piece.get("logprobs") or {}).get(name, [])
        return [choices, [totals["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion")]]

    draws = random.Random(2)
    fields = {"stream": True, "stream_options": {"include_usage": True}, "prompt_logprobs": None}
    bodies = [
        completion(draws, tokenizer) | fields | some(draws, {"stream_interval": [3]})
        for _ in range(20)
    ]
    for body in bodies:
        if body.get("echo") and "logprobs" in body:
            # When vLLM merges two samples' outputs, it loses the prompt's logprobs and fails.
            body.pop("n", None)
    assert differences(both, "/v1/completions", bodies, joined) == []


def test_chat(both, tokenizer):
    def given(value):
        """vLLM has many more fields for tools and reasoning, all null or empty."""
        if isinstance(value, dict):
            return {name: given(item) for name, item in value.items() if item not in (None, [])}
        return list(map(given, value)) if isinstance(value, list) else value

    def view(reply):
        for choice in reply["choices"]:
            choice.pop("prompt_token_ids", None)
            del choice["message"]["role"]
        return given(reply)

    draws = random.Random(3)
    bodies = [
        sampling(draws, tokenizer)
        | conversation(draws)
        | draws.choice(
            [{}, {"logprobs": True, "top_logprobs": 0, "return_tokens_as_token_ids": False}]
        )
        for _ in range(20)
    ]
    assert differences(both, "/v1/chat/completions", bodies, view) == []


def test_tokenize(both):
    draws = random.Random(4)
    bodies = [
        draws.choice([conversation(draws), {"prompt": text(draws)}])
        | some(draws, {"return_token_strs": [True], "add_special_tokens": [True, False]}, 0.5)
        for _ in range(30)
    ]
    assert differences(both, "/tokenize", bodies) == []
