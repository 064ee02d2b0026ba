"""Where contexts are cut into tokens, against stock tokenizers, and how windows cover a text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from completiond import CompletionError
from completiond.core.loglikelihood.plan import plan_loglikelihood
from completiond.core.loglikelihood.windows import Labels, Window
from completiond.core.loglikelihood.words import first_tokens
from completiond.core.request.options import DialectOptions
from tests.support.plans import TOKENIZERS, stock_tokenizer, validator

PIECES = [
    "He was unhappy",
    " in 東京",
    "。",
    " 🍵",
    "\n\n",
    "  ",
    "1234567",
    " the",
    "'s",
    "====",
    "é",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=80).map("".join)


def plan(name=TOKENIZERS[0], window=4096, rules=(), **fields):
    return plan_loglikelihood(validator(name, window, **dict(rules)), fields, DialectOptions())


@pytest.mark.parametrize("name", [name for name in TOKENIZERS if "t5" not in name])
@settings(max_examples=60)
@given(text=TEXTS, rival=st.sampled_from(PIECES), data=st.data())
def test_wherever_a_text_is_cut_its_own_tokens_are_scored(name, text, rival, data):
    cut = data.draw(st.integers(0, len(text) - 1))
    context, texts = text[:cut], [text[cut:], rival]
    split = plan(name, context=context, continuations=texts, detail="tokens").contexts[0].split

    def encode(text):
        return stock_tokenizer(name)(text, add_special_tokens=False).input_ids

    own, joints = encode(context), [encode(context + text) for text in texts]
    shared = max(n for n in range(len(own) + 1) if all(own[:n] == each[:n] for each in joints))
    tokenizer = validator(name).tokenizer
    assert split.context == (tokenizer.bos + own[:shared] if shared else tokenizer.document_start)
    assert [each.ids for each in split.continuations] == [each[shared:] for each in joints]
    assert context[: split.context_chars] + split.overlap == context
    assert bool(split.overlap) == (shared < len(own))
    for continuation, text in zip(split.continuations, texts, strict=True):
        assert continuation.text == split.overlap + text
        assert list(continuation.offsets) == sorted(continuation.offsets)


@pytest.mark.parametrize("bos", [[], [1]])
@given(
    context=st.integers(1, 40),
    lengths=st.lists(st.just(1) | st.integers(1, 40), min_size=1, max_size=3),
    stride=st.integers(1, 15),
)
def test_windows_score_each_token_once_with_enough_before_it(bos, context, lengths, stride):
    before = bos + list(range(10, 10 + context))
    given = [list(range(100, 100 + length)) for length in lengths]
    planned = plan("byte-fallback", 16, context=before, continuations=given, stride=stride)
    scored, contexts = [[] for _ in given], set()
    (windows,) = planned.contexts
    apart = []
    for each in windows:
        if isinstance(each, Labels):
            apart += [Window(n, 0, each.ids + given[n], each.start) for n in each.continuations]
        else:
            apart.append(each)
    assert len(windows) == len(list(windows))
    for number, offset, ids, start in apart:
        whole = before + given[number]
        assert (ids[: len(bos)], len(ids) <= 16) == (bos, True)
        assert start >= min(16 - stride, whole.index(ids[start]))
        own = ids[len(bos) :]
        assert own == whole[whole.index(own[0]) :][: len(own)]
        if not scored[number]:
            contexts.add(tuple(ids[:start]))
        assert offset == len(scored[number])
        scored[number] += ids[start:]
    assert (scored, len(contexts)) == (given, 1)
    assert bool(planned.warnings) == (len(before) + max(lengths) > 16)


@pytest.mark.parametrize("continuation", ["<s>hello", [1, 300]])
def test_a_document_has_one_bos(continuation):
    split = plan("byte-fallback", continuations=continuation).contexts[0].split
    assert (split.context, 1 in split.continuations[0].ids) == ([1], False)


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        (["He", " was", " un", "happy", ".\n", "So"], ["He", " was", " unhappy.\n", "So"]),
        ([" ", " a", " ", "1", "2"], ["  a", " 12"]),
        (["東京", "は", "", "首", "。", "A", "B"], ["東京", "は", "首。", "AB"]),
        (["は", "「", "東", "」"], ["は", "「東」"]),
        (["น", "้ำ", "ชา"], ["น้ำ", "ชา"]),
    ],
)
def test_words(tokens, words):
    offsets = [len("".join(tokens[:number])) for number in range(len(tokens))]
    text = "".join(tokens)
    starts = [offsets[number] for number in first_tokens(text, offsets)]
    assert [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)] == words


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({}, "continuations", "required"),
        ({"continuations": []}, "continuations", "empty"),
        ({"continuations": ["a", ""]}, "continuations", "index 1"),
        ({"context": "a", "continuations": "\x04"}, "continuations", "no tokens"),
        ({"context": "a", "continuations": [5]}, "continuations", "as `context` is"),
        ({"context": ["a", "b"], "continuations": "c"}, "context", "one string"),
        ({"context": [10**6], "continuations": [5]}, "context", "49151"),
        ({"continuations": [-1]}, "continuations", "-1"),
        ({"continuations": "a", "stride": 4096}, "stride", "less than the window"),
        ({"continuations": "a", "stride": 0}, "stride", "1"),
        ({"continuations": [5] * 9000, "stride": 1}, "stride", "4906 windows"),
        ({"continuations": "a", "detail": "letters"}, "detail", "words"),
        ({"continuations": ["a"] * 2049}, "continuations", "2048"),
        ({"context": "a", "continuations": ["b" * 90] * 5}, "continuations", "400 characters"),
        ({"continuations": [[5] * 90] * 5}, "continuations", "400 characters or ids"),
    ],
)
def test_refusals(fields, param, words):
    rules = {"max_prompt_chars": 100} if "characters" in words else {}
    with pytest.raises(CompletionError, match=words) as caught:
        plan(rules=rules, **fields)
    assert (caught.value.param, caught.value.status) == (param, 400)
