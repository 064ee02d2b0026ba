from dataclasses import dataclass

import pytest

from completiond.core.errors import CompletionError
from completiond.core.planning.plan import Sampling
from completiond.core.request.completion import CompletionRequest
from tests.support.plans import files, plan


def refused(fields, **rules):
    with pytest.raises(CompletionError) as caught:
        plan({"prompt": "Hi"} | fields, **rules)
    return caught.value


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": 2.5}, ["2 without", "2.5"]),
        ({"temperature": float("nan")}, ["finite"]),
        ({"max_tokens": -2}, ["-1", "-2"]),
        ({"max_tokens": 1.5}, ["integer", "1.5"]),
        ({"max_tokens": True}, ["number", "true"]),
        ({"min_tokens": 17}, ["16", "17"]),
        ({"logprobs": 21}, ["20", "21"]),
        ({"n": 0}, ["1", "0"]),
        ({"n": 4097}, ["4096", "4097"]),
        ({"n": 128, "prompt": ["a"] * 1024}, ["4096", "131072"]),
        ({"best_of": 2, "n": 3}, ["3", "2"]),
        ({"best_of": 3, "stream": True}, ["stream"]),
        ({"prompt": []}, ["empty"]),
        ({"prompt": [[1], []]}, ["empty"]),
        ({"prompt": [1, "a"]}, ["token ids"]),
        ({"prompt": [True]}, ["token ids"]),
        ({"prompt": 5}, ["token ids"]),
        ({"prompt": [-1]}, ["49151", "-1"]),
        ({"prompt": "\ud800"}, ["surrogate"]),
        ({"prompt": ["a"] * 2049}, ["2048", "2049"]),
        ({"prompt": "a" * 2_000_001, "truncate_prompt_tokens": 5}, ["2000000", "2000001"]),
        ({"stop": ["a"] * 257}, ["256", "257"]),
        ({"stop": "a" * 1025}, ["1024", "1025"]),
        ({"stop": [1]}, ["stop[0]", "string"]),
        ({"stop_token_ids": [49152]}, ["49151", "49152"]),
        ({"logit_bias": {"5": 101}}, ["100", "101"]),
        ({"logit_bias": {"word": 1}}, ["integer", "word"]),
        ({"logit_bias": {"49152": 1}}, ["49151"]),
        ({"repetition_penalty": 1e300}, ["1e+300"]),
        ({"truncate_prompt_tokens": 0}, ["0"]),
        ({"logprobs": 20, "n": 4000, "max_tokens": 100}, ["8000000", "8400000"]),
        ({"guided_json": "[" * 70_000}, ["65536", "70000"]),
        ({"guided_json": "[1]"}, ["object"]),
        ({"guided_json": "{"}, ["line 1"]),
        ({"stop_token_ids": [True]}, ["token ids"]),
        ({"prompt": [[1] * 10**5 + [1.5]]}, ["[[1, 1", "..."]),
        ({"stream_options": 3}, ["object"]),
        ({"ignore_eos": True, "guided_regex": "a"}, ["guided_regex"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_give_field_limit_and_value(fields, words):
    error, field = refused(fields), next(iter(fields))
    assert (error.status, error.param) == (400, field)
    assert all(word in error.message for word in [f"`{field}", *words]), error.message


def test_null_means_not_given():
    clean, parse = {"prompt": "Hi", "seed": 1}, CompletionRequest.parse
    nulls = dict.fromkeys([*CompletionRequest.model_fields, "unheard_of"])
    assert parse(nulls | clean) == parse(clean)


def test_lenient_spellings():
    loose = {
        "max_tokens": "16",
        "n": 2.0,
        "echo": 1,
        "logprobs": True,
        "logit_bias": [],
        "stop": "a",
    }
    clean = {"max_tokens": 16, "n": 2, "echo": True, "logprobs": 1, "logit_bias": {}, "stop": ["a"]}
    parse = CompletionRequest.parse
    assert parse({"prompt": [1.0, 2]} | loose) == parse({"prompt": [[1, 2]]} | clean)
    nothing = plan(
        {"prompt": "a", "logprobs": False, "stop": [""], "best_of": 1, "n": 2, "top_k": -1}
    )
    assert (nothing.sampling.logprobs, nothing.stops.strings, nothing.candidates) == (None, (), 2)


def test_the_window():
    error = refused({"prompt": [[1], [1] * 90], "max_tokens": 11}, window=100)
    assert error.code == "context_length_exceeded"
    for words in ("maximum context length is 100", "prompt 1 has 90", "11 more", "101 in all"):
        assert words in error.message
    assert plan({"prompt": [1] * 90, "max_tokens": -1}, window=100).prompts[0].max_tokens == 10
    clamped = plan({"prompt": [1] * 90}, window=100, clamp_max_tokens=True)
    assert clamped.prompts[0].max_tokens == 10
    assert clamped.warnings == ["`max_tokens` was lowered from 16 to 10 for the prompt."]


@pytest.mark.parametrize(
    "fields",
    [{"truncate_prompt_tokens": 95}, {"truncate_prompt_tokens": -1, "max_tokens": 100}, {}],
)
def test_truncation_is_advised_only_to_a_client_that_did_not_ask_for_it(fields):
    error = refused({"prompt": [1] * 200} | fields, window=100)
    assert error.code == "context_length_exceeded"
    assert ("truncate_prompt_tokens" in error.message) == (not fields)


def test_echoes_and_kept_candidates_count_in_bytes():
    echo = {"echo": True, "max_tokens": 0}
    for stream in (False, True):
        error = refused(echo | {"prompt": "-" * 120_000, "n": 4096, "stream": stream}, window=4096)
        assert (error.param, "268435456 bytes" in error.message) == ("echo", True)
    wide = echo | {"prompt": ["東" * 100, "\x01" * 50], "n": 10}
    assert "6040" in refused(wide, max_reply_bytes=6039).message
    error = refused({"best_of": 4096, "max_tokens": -1})
    assert (error.param, "268435456 bytes" in error.message) == ("best_of", True)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": " international" * 8600, "echo": True, "n": 128},
        {"best_of": 20, "max_tokens": -1},
        {"prompt": ["a"] * 1024, "best_of": 4, "max_tokens": 4096},
        {"prompt": ["a"] * 2048, "n": 2, "max_tokens": -1},
    ],
    ids=["echo", "best_of", "batch with best_of", "batch"],
)
def test_large_requests_of_real_users_fit(fields):
    assert plan({"prompt": "a"} | fields, window=2**17).prompts


def test_the_copies_of_a_suffix_are_bounded():
    fields = {"prompt": ["a"] * 2048, "suffix": "7" * 9000}
    assert refused(fields, name="byte-fallback", window=2**17).param == "suffix"


def test_a_huge_prompt_is_refused_without_tokenizing_any(monkeypatch):
    monkeypatch.delattr("completiond.core.tokens.tokenizer.Tokenizer.encode")
    assert refused({"prompt": ["Hi", "word " * 10**6]}).code == "context_length_exceeded"


def test_truncation_keeps_the_end_and_the_hidden_bos():
    name, fields = (
        "FacebookAI/roberta-base",
        {"prompt": "one two three four", "echo": True, "logprobs": 0},
    )
    cut = plan(fields | {"truncate_prompt_tokens": 2}, name)
    (prompt,) = cut.prompts
    assert (prompt.text, prompt.offsets, prompt.ids[0], len(prompt.ids)) == (
        " three four",
        [0, 6],
        0,
        3,
    )
    assert "first 2 of the 4 tokens" in cut.warnings[0]
    fitted = plan(fields | {"truncate_prompt_tokens": -1, "max_tokens": 6}, name, window=10)
    assert fitted.prompts[0].text == " two three four"
    assert plan(fields | {"truncate_prompt_tokens": 4}, name).warnings == []


def test_truncation_replaces_a_bos_that_was_written_as_text():
    fields = {"truncate_prompt_tokens": -1, "max_tokens": 7}
    written, plain = (
        plan(fields | {"prompt": start + "a b c d"}, "FacebookAI/roberta-base", window=10)
        for start in ("<s>", "")
    )
    assert written.prompts[0].ids == plain.prompts[0].ids == [0, 740, 385]


def test_unknown_fields_are_named_with_the_nearest():
    fields = {
        "prompt": "a",
        "Max_Tokens": 3,
        "mystery": 1,
        "stream_options": {"include_use": True},
    }
    planned = plan(fields)
    assert planned.ignored == ["Max_Tokens", "mystery", "stream_options.include_use"]
    assert "`max_tokens`" in planned.warnings[0]
    assert "`include_usage`" in planned.warnings[2]
    assert refused(fields, strict=True).param == "Max_Tokens"


@pytest.mark.parametrize(
    ("sent", "offered"),
    [
        ("permitted_token_ids", "allowed_token_ids"),
        ("banned_token_ids", None),
        ("bad_token_ids", None),
        ("suppress_tokens", None),
        ("bos_token_id", None),
        ("max_p", None),
        ("negative_prompts", None),
        ("no_stream", None),
        ("exclude_stop_str_in_output", None),
        ("special_tokens", "add_special_tokens"),
        ("keep_special_tokens", "add_special_tokens"),
        ("remove_special_tokens", "skip_special_tokens"),
        ("max_gen_tokens", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("maxTokens", "max_tokens"),
        ("ingore_eos", "ignore_eos"),
        ("stop_token_id", "stop_token_ids"),
        ("temprature", "temperature"),
    ],
)
def test_a_hint_never_offers_the_opposite(sent, offered):
    (warning,) = plan({"prompt": "a", sent: 1}).warnings
    assert warning.endswith(f"Did you mean `{offered}`?" if offered else "was ignored.")


def test_a_missing_prompt_says_what_came_instead():
    for fields, words in (
        ({"Prompt": "a"}, '"Prompt"'),
        ({"messages": []}, "/v1/chat/completions"),
    ):
        with pytest.raises(CompletionError, match=words):
            plan(fields)


def test_drawing_seeds_can_be_turned_off():
    assert plan({"prompt": "a"}, draw_seeds=False).prompts[0].seed is None
    assert plan({"prompt": "a", "seed": 0}, draw_seeds=False).prompts[0].seed == 0


def test_any_field_that_is_not_known_to_be_harmless_rules_out_the_scored_greedy_token():
    others = {"repetition_penalty": 2, "logit_bias": {1: 1}, "min_tokens": 1, "temperature": 1}
    assert Sampling(temperature=0, top_p=0.5, presence_penalty=1, logprobs=3).picks_likeliest
    assert not any(Sampling(**{"temperature": 0, n: v}).picks_likeliest for n, v in others.items())

    @dataclass(frozen=True)
    class Extended(Sampling):
        new_field: int = 0

    assert not Extended(temperature=0, new_field=1).picks_likeliest


def test_a_large_batch_is_refused_after_little_of_it_is_tokenized(monkeypatch):
    """The prompt that is too long is the last, and the shortest in characters."""
    prompts = ["the window " * 300] * 400 + ["7" * 1100]
    tokenizer, seen = files().tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    with pytest.raises(CompletionError, match="prompt 400 has 1100 tokens"):
        plan({"prompt": prompts})
    assert sum(seen) < sum(map(len, prompts)) / 20
