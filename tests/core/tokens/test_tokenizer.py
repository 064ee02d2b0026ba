from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.plans import TOKENIZERS, files, plan, stock_tokenizer
from tests.support.wire import label_bytes

PIECES = ["a", " ", "  ", "The", " tea", "\n", "\r\n", "\t", "🍵", "東京", "é", "12", ".", "\\"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)
LOSSLESS = [name for name in TOKENIZERS if "t5" not in name]
SCORE = {"echo": True, "logprobs": 0, "max_tokens": 0}


def prompt_of(source, name=TOKENIZERS[0], **fields):
    return plan({"prompt": source} | SCORE | fields, name).prompts[0]


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=texts | st.text(min_size=1))
def test_ids_equal_auto_tokenizers_and_the_echo_is_the_clients_text(name, text):
    stock, prompt = stock_tokenizer(name), prompt_of(text, name)
    expected = stock(text).input_ids
    if expected[-1:] == [stock.eos_token_id]:
        expected.pop()
    assert prompt.ids == (expected or files(name).tokenizer.document_start)
    assert prompt.text == text
    assert len(prompt.offsets) == len(prompt.ids) - prompt.hidden
    assert list(prompt.offsets) == sorted(prompt.offsets)
    assert all(offset < len(text) for offset in prompt.offsets)
    assert list(prompt.offsets[:1]) in ([], [0])


@pytest.mark.parametrize("name", LOSSLESS)
@given(text=texts)
def test_token_bytes_and_offsets_agree_with_the_text(name, text):
    vocabulary = files(name).tokenizer.vocabulary
    prompt = prompt_of(text, name)
    ids = prompt.ids[prompt.hidden :]
    pieces = [label_bytes(vocabulary.labels[token]) for token in ids]
    if name == "byte-fallback":
        pieces[0] = pieces[0].removeprefix(b" ")
    assert b"".join(pieces) == text.encode()
    starts = [0, *accumulate(map(len, pieces[:-1]))]
    assert prompt.offsets == [len(text.encode()[:at].decode(errors="ignore")) for at in starts]
    from_ids = prompt_of(ids, name)
    assert (from_ids.text, from_ids.offsets, from_ids.ids) == (text, prompt.offsets, ids)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_no_two_ids_share_a_label(name):
    labels = files(name).tokenizer.vocabulary.labels
    assert len(set(labels)) == len(labels)
    assert not {"", "<0x0A>", "▁the", "Ġthe"} & set(labels)
    assert " the" in labels


def test_a_fallback_twin_takes_the_bytes_form():
    tokenizer = files("byte-fallback").tokenizer
    labels = [
        tokenizer.vocabulary.labels[tokenizer.backend.token_to_id(piece)]
        for piece in ("a", "<0x61>", "<0x0A>", "<0xE4>")
    ]
    assert labels == ["a", "bytes:a", "\n", "bytes:\\xe4"]


def test_sentencepiece_offsets():
    prompt = prompt_of("Hello  big world", "google-t5/t5-small")
    assert (prompt.offsets, prompt.hidden) == ([0, 5, 10], 0)


def test_a_dropped_character_stays_in_the_echo():
    prompt = prompt_of("one\x04 two")
    assert (prompt.text, prompt.offsets) == ("one\x04 two", [0, 3])


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "byte-fallback"])
def test_never_two_bos(name):
    bos = stock_tokenizer(name).bos_token_id
    ours, theirs = prompt_of("a", name), prompt_of("<s>a", name)
    assert (ours.ids[0], ours.hidden) == (bos, 1)
    assert (theirs.ids.count(bos), theirs.hidden) == (1, 0)
    assert bos not in prompt_of("a", name, add_special_tokens=False).ids


@pytest.mark.parametrize("empty", ["", None])
def test_an_empty_prompt_starts_a_document(empty):
    prompt = prompt_of(empty)
    assert (prompt.ids, prompt.hidden, prompt.text) == ([0], 1, "")
