"""Other names, off values, the operator's defaults, and what the log says of them."""

import json
import logging

import pytest

from completiond.core.errors import CompletionError, StartupError
from completiond.service.log_once import MOST_LINES, LogOnce
from completiond.settings import load_settings
from tests.support.front_ends import CONTINUE, MIKUPAD, SILLYTAVERN
from tests.support.plans import plan
from tests.support.scripted import scripted_server
from tests.support.servers import ROOT
from tests.support.wire import events, fold, label_bytes


@pytest.fixture(scope="module")
def templated(tiny_model):
    with scripted_server(model=tiny_model) as server:
        yield server


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("completiond"), "propagate", True)
    return lambda: [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("config", "body"), [("writing", MIKUPAD), ("writing", SILLYTAVERN), ("code", CONTINUE)]
)
def test_their_bodies_are_healed_and_raise_no_warning(config, body):
    settings = load_settings({"strict": True}, ROOT / "configs" / f"{config}.toml")
    with scripted_server(**settings.model_dump(exclude_unset=True)) as server:
        chunks = events(server.post(prompt="She saw a ", **body | {"seed": 1}))
    assert "warnings" not in chunks[0]
    assert server.engine.openings[-1].resumed
    (choice,) = fold(chunks)
    if body.get("logprobs"):  # mikupad finds a chunk's text among the alternatives.
        assert b"".join(map(label_bytes, choice["logprobs"]["tokens"])).decode() == choice["text"]
        first = chunks[0]["choices"][0]
        assert first["text"] in first["logprobs"]["top_logprobs"][0]


@pytest.mark.parametrize("fields", [{"banned_strings": "zzz"}, {"token_healing": True}])
def test_a_steered_stream_sends_its_prompt_once(scripted, fields):
    reply = scripted.post(prompt="Hi th", echo=True, stream=True, return_token_ids=True, **fields)
    assert reply.text.count('"prompt_token_ids":[') == 1


def test_other_names_act_and_ours_win():
    fields = {"prompt": "a", "n_predict": 3, "nsigma": 1.5, "ban_eos_token": True}
    planned = plan(fields | {"stop": "x", "stopping_strings": ["y"], "custom_token_bans": "5, 6"})
    sampling = planned.sampling
    assert (planned.prompts[0].max_tokens, sampling.top_n_sigma, sampling.ignore_eos) == (
        3,
        1.5,
        False,
    )
    assert (planned.stops.strings, sampling.bad_words) == (("x",), ((5,), (6,), (0,)))
    assert planned.ignored == ["stopping_strings"]
    assert "contradicts `stop`" in planned.warnings[0]
    with pytest.raises(CompletionError, match="`typical` should") as refused:
        plan({"prompt": "a", "typical": 7})
    assert refused.value.param == "typical"


@pytest.mark.parametrize(
    "field",
    [
        {"mirostat_mode": 2},
        {"top_a": 0.1},
        {"use_beam_search": True},
        {"input_prefix": "def"},
        {"chat_template": "{{ messages }}"},
        {"grammar": "root ::= 'a'", "guided_grammar": "root ::= 'b'"},
    ],
    ids=lambda field: next(iter(field)),
)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", SILLYTAVERN | {"prompt": "a", "model": None}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/mii/a", {"prompts": "a"}),
        ("/v1/llm/completions-sync", {"prompt": "a"}),
    ],
    ids=["completions", "chat", "mii", "llm_engine"],
)
def test_a_feature_that_we_lack_is_refused_by_name_once_it_is_on(templated, path, body, field):
    reply = templated.post(path, **body | field)
    assert (reply.status_code, f"`{next(iter(field))}`" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"grammar": "root ::= [a]"}, {"guided_grammar": "root ::= [a]"}),
        (
            {"grammar_string": "root ::= [a]", "guided_grammar": ""},
            {"guided_grammar": "root ::= [a]"},
        ),
        ({"json_schema": {"type": "null"}}, {"guided_json": {"type": "null"}}),
        ({"guided_json": {}, "json_schema": {}, "grammar": "", "banned_tokens": []}, {}),
        ({"banned_tokens": ["little"], "banned_strings": []}, {"banned_strings": ["little"]}),
        ({"banned_tokens": [5, 6]}, {"custom_token_bans": [5, 6]}),
        ({"banned_strings": '["a", "b"]'}, {"banned_strings": ["a", "b"]}),
        ({"banned_strings": "[laughs], he said"}, {"banned_strings": ["[laughs], he said"]}),
        ({"bad_words": ' "a", "b"'}, {"bad_words": ["a", "b"]}),
        ({"dry_sequence_breakers": '" fox", " red"'}, {"dry_sequence_breakers": [" fox", " red"]}),
        ({"dry_sequence_breakers": '"'}, {"dry_sequence_breakers": ['"']}),
        ({"repeat_penalty": 3, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 3, "repeat_last_n": 0, "rep_pen_range": 0}, {"repetition_penalty": 3}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"penalize_nl": False}, {}),
    ],
    ids=lambda fields: " ".join(fields),
)
def test_another_spelling_gives_the_same_plan(theirs, ours):
    one, other = (plan({"prompt": "a", "dry_multiplier": 1} | fields) for fields in (theirs, ours))
    assert (one.sampling, one.bans.strings) == (other.sampling, other.bans.strings)
    assert one.warnings == []


@pytest.mark.parametrize("text", ["fox, red", '"fox"', "[fox]", '["fox"'])
def test_breakers_that_could_be_read_in_two_ways_are_refused(text):
    with pytest.raises(CompletionError, match=r"`dry_sequence_breakers` .*list of strings"):
        plan({"prompt": "a", "dry_sequence_breakers": text})


@pytest.mark.parametrize(
    ("defaults", "sent"),
    [
        ({"min_tokens": 3}, {"max_tokens": 0}),
        (
            {"min_tokens": 3, "banned_strings": ["a"], "ban_eos_token": True},
            {"guided_choice": ["a"]},
        ),
        ({"guided_regex": "a"}, {"guided_choice": ["b"]}),
        ({"guided_regex": "a"}, {"ignore_eos": True}),
        ({"temperature": 3, "temperature_last": True}, {"temperature_last": False}),
    ],
)
def test_a_default_gives_way_to_what_the_client_sent(defaults, sent):
    planned = plan({"prompt": "a"} | sent, defaults=defaults | {"top_p": 0.5})
    assert planned.sampling == plan({"prompt": "a", "top_p": 0.5} | sent).sampling
    assert len(planned.warnings) == len(defaults.keys() - sent.keys())


def test_defaults_apply_where_a_client_sends_nothing():
    defaults = {"temperature": 0.5, "max_new_tokens": 7, "top_p": 0.3}
    planned = plan(
        {"prompt": "a", "temperature": None, "top_p": 1, "n_predict": 2}, defaults=defaults
    )
    assert (planned.sampling.temperature, planned.sampling.top_p) == (0.5, 1)
    assert planned.prompts[0].max_tokens == 2
    assert plan({"prompt": "a"}, defaults=defaults).prompts[0].max_tokens == 7
    assert plan({"prompt": "a", "min_tokens": 9}, defaults=defaults).prompts[0].max_tokens == 9
    assert not plan({"prompt": "a", "stopping_strings": []}, defaults={"stop": "x"}).stops.strings
    assert load_settings({"defaults": json.dumps(defaults)}).defaults["max_tokens"] == 7


@pytest.mark.parametrize(
    ("defaults", "sent", "top_p"),
    [
        ({}, {}, 0.9),
        ({"top_p": 0.5}, {}, 0.5),
        ({"top_p": 0.5}, {"top_p": 0.9}, 0.9),
        ({"do_sample": False}, {"do_sample": True}, 0.9),
    ],
)
def test_the_operators_defaults_come_between_a_dialects_and_the_clients(defaults, sent, top_p):
    with scripted_server(defaults=defaults) as server:
        server.post("/mii/a", prompts=["a"], max_new_tokens=1, **sent)
        ((_, sampling),) = server.engine.generated
        assert (sampling.top_p, sampling.temperature) == (top_p, 1)


@pytest.mark.parametrize(
    ("defaults", "words"),
    [
        ({"token_heeling": True}, "Did you mean `token_healing`"),
        ({"top_p": 7}, "`top_p` should be"),
        ({"n": 2}, "only a client"),
        ({"mirostat": 2}, "`mirostat` is a feature"),
        ("{top_p: 1}", "`defaults`"),
    ],
)
def test_bad_defaults_stop_the_server(defaults, words):
    with pytest.raises(StartupError, match=words):
        load_settings({"defaults": defaults})


def test_an_ignored_field_is_logged_once(scripted, logged, monkeypatch):
    monkeypatch.setattr(
        "completiond.service.jobs.completion._log_ignored", LogOnce("ignored", "name")
    )
    for _ in range(2):
        scripted.complete("a", **{"top_b": 1, "new\nline": 1})
    assert [record.fields for record in logged()] == [{"name": "top_b"}, {"name": "new\nline"}]
    for batch in range(4):
        scripted.complete("a", **{f"x{batch}-{number}": 1 for number in range(100)})
    assert len(logged()) == MOST_LINES


@pytest.mark.parametrize("settings", [{}, {"key": "k"}, {"cors_origins": ["http://other"]}])
def test_a_refused_page_is_logged_with_the_flag_that_allows_it(settings, logged, monkeypatch):
    monkeypatch.setattr("completiond.server.access._log_refused._seen", set())
    asking = {"Origin": "null", "Access-Control-Request-Method": "POST"}
    with scripted_server(**settings) as server:
        server.http.headers.pop("Authorization", None)
        for _ in range(2):
            assert server.http.options("/v1/completions", headers=asking).status_code >= 400
    (record,) = logged()
    assert "--cors-origins" in record.message
    assert record.fields == {"origin": "null"}


def test_mikupad_counts_tokens_from_a_local_file():
    with scripted_server(key="k", cors_origins=["null"]) as server:
        body = {"text": "Once upon a time"}
        reply = server.http.post("/v1/token/encode", json=body, headers={"Origin": "null"})
        ids = server.post("/tokenize", prompt=body["text"]).json()["tokens"]
        assert server.post("/v1/token/decode", tokens=ids).json() == body
    assert reply.json() == {"tokens": ids, "length": 4}
    assert reply.headers["Access-Control-Allow-Origin"] == "null"
