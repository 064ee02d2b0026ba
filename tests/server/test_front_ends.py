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
        chunks = events(server.post(prompt="She saw a ", **body))
    assert "warnings" not in chunks[0]
    assert server.engine.openings[0].allowed
    (choice,) = fold(chunks)
    if body.get("logprobs"):  # mikupad finds a chunk's text among the alternatives.
        assert b"".join(map(label_bytes, choice["logprobs"]["tokens"])).decode() == choice["text"]
        first = chunks[0]["choices"][0]
        assert first["text"] in first["logprobs"]["top_logprobs"][0]


def test_other_names_act_and_ours_win():
    fields = {"prompt": "a", "n_predict": 3, "nsigma": 1.5, "ban_eos_token": True}
    planned = plan(fields | {"stop": "x", "stopping_strings": ["y"], "custom_token_bans": "5, 6"})
    sampling = planned.sampling
    assert (planned.prompts[0].max_tokens, sampling.top_n_sigma, sampling.ignore_eos) == (
        3,
        1.5,
        True,
    )
    assert (planned.stops.strings, sampling.bad_words) == (("x",), ((5,), (6,)))
    assert planned.ignored == ["stopping_strings"]
    assert "contradicts `stop`" in planned.warnings[0]
    with pytest.raises(CompletionError, match="`typical` should") as refused:
        plan({"prompt": "a", "typical": 7})
    assert refused.value.param == "typical"


def test_a_feature_that_we_lack_is_named_once_it_is_on():
    planned = plan(SILLYTAVERN | {"prompt": "a", "model": None, "mirostat_mode": 2, "top_a": 0.1})
    assert set(planned.ignored) == {"mirostat_mode", "mirostat_tau", "mirostat_eta", "top_a"}


def test_defaults_apply_where_a_client_sends_nothing():
    defaults = {"temperature": 0.5, "max_new_tokens": 7, "top_p": 0.3}
    planned = plan(
        {"prompt": "a", "temperature": None, "top_p": 1, "n_predict": 2}, defaults=defaults
    )
    assert (planned.sampling.temperature, planned.sampling.top_p) == (0.5, 1)
    assert planned.prompts[0].max_tokens == 2
    assert plan({"prompt": "a"}, defaults=defaults).prompts[0].max_tokens == 7
    assert load_settings({"defaults": json.dumps(defaults)}).defaults["max_tokens"] == 7


@pytest.mark.parametrize(
    ("defaults", "words"),
    [
        ({"token_heeling": True}, "Did you mean `token_healing`"),
        ({"top_p": 7}, "`top_p` should be"),
        ({"n": 2}, "only a client"),
        ("{top_p: 1}", "`defaults`"),
    ],
)
def test_bad_defaults_stop_the_server(defaults, words):
    with pytest.raises(StartupError, match=words):
        load_settings({"defaults": defaults})


def test_an_ignored_field_is_logged_once(scripted, logged, monkeypatch):
    monkeypatch.setattr("completiond.service.completion._log_ignored", LogOnce("ignored", "name"))
    for _ in range(2):
        scripted.complete("a", **{"top_a": 1, "new\nline": 1})
    assert [record.fields for record in logged()] == [{"name": "top_a"}, {"name": "new\nline"}]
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
    assert reply.json() == {"tokens": ids, "length": 4}
    assert reply.headers["Access-Control-Allow-Origin"] == "null"
