"""A prefix's echo is rendered once, and must read the same as if it were rendered each time."""

from itertools import accumulate, product

import pytest

from completiond.dialects.openai.rendering import logprobs
from tests.support.scripted import true_rows

SHARED = list(range(1000, 1070))


@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 70])
def test_each_shape_of_an_echo_has_its_own_values(scripted, length):
    vocabulary = scripted.service.model.files.tokenizer.vocabulary
    shapes = product([1000, 1500], [0, 1, 2], [False, True], [False, True], [0, 2])
    for first, top_k, as_ids, with_ids, generated in shapes:
        ids = [first, *SHARED[1:length]]
        fields = {"return_tokens_as_token_ids": as_ids, "return_token_ids": with_ids}
        choice = scripted.choice(ids, echo=True, logprobs=top_k, max_tokens=generated, **fields)
        got, name = choice["logprobs"], "token_id:{}".format
        name = name if as_ids else vocabulary.labels.__getitem__
        rows = true_rows(ids, 1, length, 2)[:-1].narrowed(top_k).tokens()
        assert {len(column) for column in got.values() if column} == {length + generated}
        assert got["tokens"][:length] == list(map(name, ids))
        assert got["token_logprobs"][:length] == [None, *(row.logprob for row in rows)]
        sizes = (len(vocabulary.plain[token]) for token in ids[:-1])
        assert got["text_offset"][:length] == list(accumulate(sizes, initial=0))
        tops = [{name(t): value for t, value in [*row.top, row[:2]]} for row in rows]
        assert (got["top_logprobs"] or [])[:length] == ([None, *tops] if top_k else [])
        assert ("top_token_ids" in got) == bool(top_k and with_ids)


def test_a_shared_prefix_is_rendered_once_within_a_salt(scripted, monkeypatch):
    rendered, columns = [], logprobs._columns

    def counted(job, entries, top):
        rendered.append(len(entries))
        return columns(job, entries, top)

    monkeypatch.setattr(logprobs, "_columns", counted)

    def cost(last, salt):
        rendered.clear()
        scripted.choice([*SHARED, last], echo=True, logprobs=1, max_tokens=0, cache_salt=salt)
        return sum(rendered)

    assert [cost(1, "one"), cost(2, "one"), cost(3, "two")] == [71, 7, 71]
