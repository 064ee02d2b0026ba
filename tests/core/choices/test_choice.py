"""Properties of one choice, against decoding everything and then cutting."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond.core.choices.choice import Choice
from completiond.core.choices.events import Token, fold
from tests.support.plans import TOKENIZERS, files, plan

PIECES = ["a", "b", "ab", " ", " the", "\n", "User:", "🍵", "東", "京", "é", "\ufffd"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)


def run(fields, ids, name=TOKENIZERS[0], **rules):
    """The deltas after each token."""
    planned = plan({"prompt": "Go:", "max_tokens": len(ids)} | fields, name, **rules)
    choice = Choice(planned, planned.prompts[0], files(name).tokenizer.vocabulary, 0, 7)
    steps = [choice.start()]
    for token in ids:
        if not choice.finished:
            steps.append(choice.push(Token(token, -1.0)))
    assert choice.finished
    return steps


def whole(*arguments, **rules):
    return fold([delta for step in run(*arguments, **rules) for delta in step])


def encode(*pieces, name=TOKENIZERS[0]):
    return [token for piece in pieces for token in files(name).tokenizer.encode(piece).ids]


@st.composite
def generations(draw, name):
    """Ordinary tokens, some dropped so that characters break, and at times a special one."""
    tokenizer = files(name).tokenizer
    ids = encode(*draw(st.lists(texts, min_size=1, max_size=6)), name=name)
    ids = [token for token in ids if draw(st.integers(0, 7))] or encode("a", name=name)
    if draw(st.booleans()):
        ids.insert(
            draw(st.integers(0, len(ids))),
            draw(st.sampled_from(sorted(tokenizer.vocabulary.special))),
        )
    fields = {
        "stop": draw(st.lists(texts, max_size=3)),
        "include_stop_str_in_output": draw(st.booleans()),
        "skip_special_tokens": draw(st.booleans()),
        "logprobs": draw(st.sampled_from([None, 0])),
    }
    return fields, ids


def decode_then_cut(name, fields, ids):
    tokenizer = files(name).tokenizer
    vocabulary = tokenizer.vocabulary
    end = next((at for at, token in enumerate(ids) if token in tokenizer.eos_ids), len(ids))
    skipped = vocabulary.special if fields["skip_special_tokens"] else ()
    pieces = [b"" if token in skipped else vocabulary.bytes[token] for token in ids[:end]]
    text = b"".join(pieces).decode(errors="replace")
    matches = [(text.index(s) + len(s), -len(s), s) for s in fields["stop"] if s in text]
    if not matches:
        return pieces, text, "stop" if end < len(ids) else "length", None
    after, _, stop = min(matches)
    return (
        pieces,
        text[: after if fields["include_stop_str_in_output"] else after - len(stop)],
        "stop",
        stop,
    )


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=150)
@given(data=st.data())
def test_a_choice_equals_decode_then_cut(name, data):
    fields, ids = data.draw(generations(name))
    pieces, text, finish_reason, stop_reason = decode_then_cut(name, fields, ids)
    steps = run(fields, ids, name)
    deltas = [delta for step in steps for delta in step]
    result = fold(deltas)
    # Deltas only ever append, so an equal fold also means that nothing sent was retracted.
    assert (result.text, result.finish_reason, result.stop_reason) == (
        text,
        finish_reason,
        stop_reason,
    )
    assert result.token_ids == ids[: len(steps) - 1]
    assert not any(delta.finish_reason for delta in deltas[:-1])
    if fields["logprobs"] is None:
        assert all(delta.text for delta in deltas[:-1])
        return
    assert all(len(delta.entries) == 1 for delta in deltas[:-1])
    assert [entry.id for entry in result.entries] == ids[: len(result.entries)]
    starts = [
        len("Go:") + len((b"".join(pieces[:at]) + piece[:1]).decode(errors="replace")) - 1
        for at, piece in enumerate(pieces)
    ]
    for at, piece in enumerate(pieces):
        if piece:
            listed = at < len(result.entries)
            assert listed == (starts[at] < len("Go:" + text))
            assert not listed or result.entries[at].offset == starts[at]


@pytest.mark.parametrize("name", TOKENIZERS[::4])
@settings(max_examples=200)
@given(data=st.data(), stream=st.booleans(), echo=st.booleans(), least=st.integers(0, 1))
def test_grouping_the_tokens_changes_nothing(name, data, stream, echo, least):
    fields, ids = data.draw(generations(name))
    fields |= {"stream": stream, "echo": echo, "min_tokens": least}
    singly = [delta for step in run(fields, ids, name) for delta in step]
    planned = plan({"prompt": "Go:", "max_tokens": len(ids)} | fields, name)
    choice = Choice(planned, planned.prompts[0], files(name).tokenizer.vocabulary, 0, 7)
    deltas, left = choice.start(), ids
    while not choice.finished:
        size = data.draw(st.integers(1, len(left)))
        group, left = left[:size], left[size:]
        deltas += choice.extend([Token(token, -1.0) for token in group])
        if choice.finished and left and "\ufffd" not in "".join(fields["stop"]):
            assert choice.could_end(group)
    assert fold(deltas) == fold(singly)
    assert deltas == singly or not stream


def sent(fields, *pieces):
    return ["".join(delta.text for delta in step) for step in run(fields, encode(*pieces))[1:]]


def test_a_token_is_held_only_while_it_could_be_part_of_a_stop():
    assert sent({"stop": "User:"}, "Hi", "User", " no", "User", ":") == [
        "Hi",
        "",
        "User no",
        "",
        "",
    ]
    assert sent({"stop": "User:", "include_stop_str_in_output": True}, "User", ":") == ["User", ":"]


def test_half_a_character_is_held_only_if_it_could_start_a_stop():
    ids = encode("東", "a")
    assert [len(step) for step in run({"stop": "x", "logprobs": 0}, ids)[1:]] == [1] * len(ids)
    assert whole({"stop": "東", "logprobs": 0}, ids).entries == []


def test_the_first_end_wins_and_then_the_longest():
    ids = encode(" together")
    assert whole({"stop": ["together", "get"]}, ids)[2::5] == (" to", "get")
    assert whole({"stop": ["et", "oget", "get"]}, ids)[2::5] == (" t", "oget")


def test_a_match_within_min_tokens_is_ignored_for_good():
    assert whole({"stop": "ab", "min_tokens": 2}, encode("a", "b", "c", "a", "b")).text == "abc"
    assert whole({"stop": "ab", "min_tokens": 1}, encode("a", "b", "c")).text == ""


def test_a_skipped_special_token_can_be_a_stop_string():
    result = whole({"stop": "<|im_end|>"}, encode("a", "<|im_end|>", "b"))
    assert (result.text, result.stop_reason, len(result.token_ids)) == ("a", "<|im_end|>", 2)


def test_a_completion_finishes_the_character_that_an_id_prompt_left_open():
    *start, last = encode("a🍵")
    result = whole({"prompt": start, "logprobs": 0}, [last, *encode("b")])
    assert (result.text, [entry.offset for entry in result.entries]) == ("🍵b", [1, 2])
    assert whole({"prompt": start, "echo": True}, []).text == "a\ufffd"


def test_offsets_can_start_at_zero():
    fields, ids = {"logprobs": 0}, encode("a", "b")
    assert [entry.offset for entry in whole(fields, ids, offsets_from_zero=True).entries] == [0, 1]
    assert whole(fields | {"echo": True}, ids, offsets_from_zero=True).entries[0].offset == 3


def test_a_completion_keeps_its_leading_space():
    name = "google-t5/t5-small"
    assert whole({"prompt": ""}, encode("Hello world", name=name), name).text == " Hello world"
