"""Healing and bans on real models."""

import re

import pytest

from tests.support.front_ends import MIKUPAD, SILLYTAVERN
from tests.support.wire import assert_close, events, fold, label_bytes, refusal

pytestmark = pytest.mark.slow
HEAL = {"token_healing": True, "return_token_ids": True}


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("It was a beauti", "ful"),
        ("import nump", "y"),
        ("東京は日本の首", "都"),
        ("1, 2, 3, ", "4,"),
    ],
)
def test_the_last_word_is_finished(server, smol, prompt, start):
    reply = server.complete(prompt, temperature=0, max_tokens=3, logprobs=2, **HEAL)
    (choice,) = reply["choices"]
    assert choice["text"].startswith(start)
    context, ids = choice["prompt_token_ids"], choice["token_ids"]
    assert smol.tokenizer.decode(context + ids) == prompt + choice["text"]
    assert_close(choice["sampled_logprobs"], smol.scores(context + ids)[len(context) - 1 :])
    labels = b"".join(map(label_bytes, choice["logprobs"]["tokens"]))
    assert labels.decode(errors="replace") == choice["text"]
    assert choice["logprobs"]["text_offset"][0] == len(prompt)
    assert reply["usage"]["completion_tokens"] == 3


def test_a_trailing_space_is_followed_by_a_word(server):
    reply = server.complete("She opened the door and saw a ", n=8, seed=1, max_tokens=1, **HEAL)
    assert all(choice["text"][0].isalpha() for choice in reply["choices"])


@pytest.mark.parametrize(
    ("prompt", "constraint", "pattern"),
    [
        ("It was a beauti", {"guided_regex": "[a-z]+ (day|night)"}, "ful (day|night)"),
        ('The sky is "', {"guided_choice": ["blue", "green"]}, "blue"),
        ("x = ", {"guided_json": {"type": "boolean"}}, "true|false"),
        ("東京は日本の首", {"guided_regex": "[都相]"}, "都"),
        ("A cup of 🍵", {"guided_choice": [" tea", " coffee"]}, " tea| coffee"),
    ],
)
def test_a_constraint_holds_for_what_follows_the_prompt(server, prompt, constraint, pattern):
    choice = server.choice(prompt, temperature=0, **constraint, **HEAL)
    assert re.fullmatch(pattern, choice["text"])
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("constraint", [{}, {"guided_choice": [" blue", "n't"]}])
@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 20, "dry_allowed_length": 1, "dry_sequence_breakers": ["blue"]},
        {"repetition_penalty": 1.5},
        {"logit_bias": {314: -100}},
        {"stop_token_ids": [314]},
        {"bad_words": ["is"]},
        {"allowed_token_ids": [4461, 0]},
    ],
)
def test_nothing_acts_on_the_word_that_the_client_wrote(server, smol, fields, constraint):
    assert smol.encode(" is blue") == [314, 4461]
    prompt, fields = "The sky is blue. The sky is", fields | {"temperature": 0, "max_tokens": 1}
    healed = server.choice(prompt, **fields, **constraint, **HEAL)
    assert healed["prompt_token_ids"] == smol.encode(prompt)
    assert healed["text"] == server.choice(prompt, **fields, **constraint)["text"]


def test_other_dialects_count_the_prompt_as_it_was_sent(server, smol):
    fields = {"prompts": "It was a beauti", "max_new_tokens": 1, "token_healing": True}
    (reply,) = server.post("/mii/a", **fields).json()
    assert reply["prompt_length"] == len(smol.encode(fields["prompts"]))


def test_masks_that_leave_nothing_are_named_as_they_were_sent(server):
    error = refusal(server.post(prompt="a", custom_token_bans=[5], allowed_token_ids=[5]))
    assert "`custom_token_bans`" in error["message"]


def test_a_ban_gives_the_next_best_token_where_it_began(server, smol):
    prompt, fields = "1, 2, 3,", {"temperature": 0, "max_tokens": 7, "return_token_ids": True}
    plain = server.choice(prompt, **fields)
    assert plain["text"] == " 4, 5, "
    choice = server.choice(prompt, banned_strings=["5, "], logprobs=0, **fields)
    context = smol.encode(prompt) + plain["token_ids"][:4]
    second = smol.logits(context)[-1].topk(2).indices[1].item()
    assert choice["token_ids"] == [*context[-4:], second, *smol.greedy([*context, second], 2)]
    ids = choice["prompt_token_ids"] + choice["token_ids"]
    assert_close(choice["sampled_logprobs"], smol.scores(ids)[-7:])
    error = refusal(server.post(prompt="a", banned_strings="x", guided_regex="a"))
    assert error["param"] == "banned_strings"


def test_penalties_go_on_across_a_ban(tiny_server):
    """A ban acts here as if its one token had been masked all along."""
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    fields |= {"frequency_penalty": 2, "logit_bias": {69: 20, 70: 19, 71: 18}}  # A, B and C.
    banned = tiny_server.choice([1, 300], banned_strings="b", **fields)
    masked = tiny_server.choice([1, 300], custom_token_bans=[70], **fields)
    assert {69, 71} <= set(masked["token_ids"])
    assert banned["token_ids"] == masked["token_ids"]


@pytest.mark.parametrize("extra", [{}, {"echo": True, "stop": ["o"]}, {"suffix": " dog"}])
def test_all_of_it_streams_and_replays(tiny_server, extra):
    bans = ["t", "E", "a ", "東"]
    fields = {"prompt": "the quick br", "max_tokens": 12, "logprobs": 1, "banned_strings": bans}
    fields |= HEAL | extra | {"dry_multiplier": 1}
    choices = tiny_server.complete(**fields, n=3, seed=5)["choices"]
    assert_close(fold(events(tiny_server.post(**fields, n=3, seed=5, stream=True))), choices)
    assert_close(tiny_server.choice(**fields, seed=choices[2]["seed"]), choices[2] | {"index": 0})
    for choice in choices:
        text = choice["text"].removeprefix(fields["prompt"]).casefold()
        assert not any(ban.casefold() in text for ban in bans)


@pytest.mark.parametrize("body", [MIKUPAD, SILLYTAVERN])
def test_front_ends_bodies(server, body):
    chunks = events(
        server.post(prompt="It was a beauti", **body | HEAL | {"model": None, "seed": 1})
    )
    assert "warnings" not in chunks[0]
    assert fold(chunks)[0]["text"].startswith("ful")


STORY = "Once upon a time, there was a"
DRY = {"dry_multiplier": 0.8, "max_tokens": 2}
TOBIAS = "We saw Tobias by the well. " + "Later we saw Tobias by the well. Later we saw Tobias"


@pytest.mark.parametrize(
    ("prompt", "fields", "text"),
    [
        (
            "User: Hi\nBot: Hello\nUser: How are you?\nBot:",
            {"stop": ["\n"], "banned_strings": ["\nUser"]},
            " I'm fine.",
        ),
        (STORY, {"banned_strings": '["little"]', "max_tokens": 2}, " curious creature"),
        (STORY, {"banned_tokens": ["little"], "max_tokens": 2}, " curious creature"),
        (STORY, {"grammar_string": 'root ::= " cat" | " dog"'}, " cat| dog"),
        (f"{STORY} ", {"banned_strings": [" little"], **HEAL, "max_tokens": 2}, "curious creature"),
        (
            f"{STORY} curious creature named Dr. Spark",
            {"banned_strings": ["Sparkle"]},
            "(?!le)(?s:.+)",
        ),
        (TOBIAS, DRY | {"dry_sequence_breakers": ["Tobias"]}, " by the"),
        (TOBIAS, DRY | {"dry_sequence_breakers": ["aw Tobia"]}, " by the"),
        (
            "the red fox ran. " * 4 + "the red",
            DRY | {"dry_sequence_breakers": '" fox", " red"', "max_tokens": 4},
            " fox ran. the",
        ),
        ("1\n2\n3", {"repetition_penalty": 9, "penalize_nl": False, "max_tokens": 1}, "\n"),
        ("1\n2\n3", {"repetition_penalty": 9, "max_tokens": 1}, "[^\n]+|\n.+"),
        (STORY, {"ban_eos_token": True, "logit_bias": {0: 100}, "max_tokens": 2}, " little girl"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_right_values_of_bans_and_penalties(server, prompt, fields, text):
    assert re.fullmatch(text, server.choice(prompt, temperature=0, **fields)["text"], re.DOTALL)


def test_xtc_keeps_the_line_break(server):
    poem = "Roses are red,\nViolets are blue,\nSugar is sweet,"
    fields = {"xtc_probability": 1, "xtc_threshold": 0.05, "max_tokens": 1, "n": 8, "seed": 1}
    assert [choice["text"] for choice in server.complete(poem, **fields)["choices"]].count("\n") > 2


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"max_tokens": -1, "truncation_length": 64}, 16),
        ({"max_tokens": 12, "truncate_prompt_tokens": -1, "suffix": " dog", **HEAL}, 12),
    ],
)
def test_a_truncation_leaves_room_to_write(tiny_server, fields, count):
    for end in ("the quick", "lazy hello", "once upon", "worl", "tea an"):
        reply = tiny_server.complete("a fox " * 700 + end, ignore_eos=True, seed=1, **fields)
        assert reply["usage"]["completion_tokens"] >= count
