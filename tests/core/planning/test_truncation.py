import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from completiond.core.choices.repetition import LoopFinder, RepetitionDetection
from completiond.core.errors import CompletionError
from tests.support.plans import files, plan


def kept(length, window=1024, **fields):
    ids = list(range(100, 100 + length))
    return [token - 100 for token in plan({"prompt": ids} | fields, window=window).prompts[0].ids]


@given(length=st.integers(1, 400), first=st.integers(0, 200), max_tokens=st.integers(0, 100))
def test_a_story_keeps_its_start_and_its_end_and_fits(length, first, max_tokens):
    room = 128 - max_tokens
    got = kept(length, 128, keep_first_tokens=first, max_tokens=max_tokens)
    head = first if first < room or length <= room else room // 2
    assert got == [*range(min(head, length)), *range(length - len(got) + head, length)][:length]
    assert min(length, room * 3 // 4) <= len(got) <= room


def test_most_turns_of_a_long_story_extend_the_one_before():
    turns = [kept(length, keep_first_tokens=50, max_tokens=24) for length in range(1000, 3000, 20)]
    hits = sum(later[: len(one)] == one for one, later in pairwise(turns))
    assert hits >= 0.8 * len(turns)


def test_sides_and_lengths():
    assert kept(9, truncate_prompt_tokens=3, truncation_side="right") == [0, 1, 2]
    assert kept(9, truncate_prompt_tokens=3, truncation_side="left") == [6, 7, 8]
    assert kept(9, truncation_length=5, max_tokens=2) == [6, 7, 8]
    assert kept(9, 5, truncation_length=99, max_tokens=2) == [6, 7, 8]
    assert len(kept(9, truncation_length=0)) == 9


@pytest.mark.parametrize(
    ("fields", "text", "offsets", "warning"),
    [
        ({"keep_first_tokens": 1}, "One five six", [0, 3, 8], "3 of the 6 tokens of the prompt, a"),
        ({"truncation_side": "right"}, "One two three", [0, 3, 7], "the last 3 of the 6"),
    ],
)
def test_echo_shows_what_was_kept(fields, text, offsets, warning):
    asked = {"prompt": "One two three four five six", "echo": True, "logprobs": 0}
    planned = plan(asked | {"truncate_prompt_tokens": 3} | fields)
    assert (planned.prompts[0].text, planned.prompts[0].offsets) == (text, offsets)
    assert warning in planned.warnings[0]


@pytest.mark.parametrize(
    ("before", "after", "lengths"), [(5, 99, (5, 35)), (99, 99, (20, 20)), (99, 5, (35, 5))]
)
def test_a_long_suffix_is_trimmed_at_its_end(before, after, lengths):
    name = "byte-fallback"
    fields = {"prompt": [300] * before, "suffix": "\x01" * (after - 1) + "\x02", "max_tokens": 6}
    planned = plan(fields | {"truncate_prompt_tokens": -1}, name, window=49)
    ids, table = planned.prompts[0].ids, files(name).tokenizer.vocabulary.bytes
    suffix = b"".join(table[token] for token in ids[2 + ids.count(300) : -1])
    assert (ids.count(300), suffix) == (lengths[0], fields["suffix"].encode()[: lengths[1]])
    assert len(planned.warnings) == (before > lengths[0]) + (after > lengths[1])


@given(st.lists(st.integers(0, 1), max_size=20), st.integers(1, 3), st.integers(2, 3))
def test_a_loop_is_a_pattern_that_ends_the_tokens_several_times(ids, least, count):
    finder = LoopFinder(
        RepetitionDetection(min_pattern_size=least, max_pattern_size=4, min_count=count)
    )
    for end, token in enumerate(ids, 1):
        sizes = [size for size in range(least, 5) if size * count <= end]
        loops = any(
            ids[end - size * count : end] == ids[end - size : end] * count for size in sizes
        )
        assert finder.push(token) == loops


@pytest.mark.parametrize("first", [None, 0, 4])
@pytest.mark.parametrize(("before", "after"), [(5, 99), (99, 99), (99, 5)])
@pytest.mark.parametrize("limit", [{"truncation_length": 49}, {"truncate_prompt_tokens": 32}])
def test_markers_in_the_prompt_stay_and_so_does_the_cursor(before, after, first, limit):
    name, prefix, suffix = "byte-fallback", "\x01" * before + "\x02", "\x03" + "\x04" * after
    fields = limit | {"keep_first_tokens": first, "echo": True, "logprobs": 0}
    planned = plan(fields | {"prompt": f"▁<PRE>{prefix}▁<SUF>{suffix}▁<MID>"}, name)
    (prompt,) = planned.prompts
    assert re.fullmatch("▁<PRE>\x01+\x02▁<SUF>\x03\x04+▁<MID>", prompt.text)
    assert 28 < len(prompt.ids) <= 49 - 16
    assert len(prompt.offsets) == len(prompt.ids) - 1
    assert len(planned.warnings) == 1


@given(first=st.integers(0, 7), length=st.integers(12, 20))
def test_a_storys_ends_meet_between_characters(first, length):
    fields = {"prompt": "🍵" * 9, "keep_first_tokens": first, "truncation_length": length}
    (prompt,) = plan(fields | {"max_tokens": 1}).prompts
    table = files().tokenizer.vocabulary.bytes
    assert b"".join(table[token] for token in prompt.ids).decode() == prompt.text != ""


def test_truncation_length_always_holds():
    assert kept(9, truncation_length=8, truncate_prompt_tokens=7, max_tokens=4) == [5, 6, 7, 8]
    (prompt,) = plan({"prompt": [5, 6], "truncation_length": 8, "max_tokens": -1}).prompts
    assert prompt.max_tokens == 6
    with pytest.raises(CompletionError, match="`truncation_length` of 8 leaves no room"):
        kept(9, truncation_length=8, max_tokens=12)
