"""The next byte after a healed prompt, by frequencies, against a plain sum over every spelling."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.plans import files
from tests.support.reference import reference
from tests.support.spellings import assert_healed_as, next_bytes
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model

pytestmark = pytest.mark.slow
DRAWS = {"token_healing": True, "max_tokens": 1, "seed": 1, "return_token_ids": True}
LETTERS = [byte for byte in range(128) if chr(byte).isalpha()]


@pytest.mark.parametrize(
    ("prompt", "tail", "letter"),
    [
        ("We walked for an hour to get there", 1, 0.0002),
        ("She opened the door, and then", 1, 0.004),
        ("You may keep your hat", 1, 0.17),
        ("Dear Sam", 1, 0.69),
        ("It was a beauti", 2, 0.9999),
        ("It was a pr", 1, None),
        ("for i in range", 1, None),
        ("x = self.na", 1, None),
        ("if x:\n  ", 1, None),
        ("他说我们", 2, None),
        ("我是中", 1, None),
        ("这是一", 1, None),
    ],
)
def test_a_byte_level_tokenizer(server, smol, engine, prompt, tail, letter):
    vocabulary = files().tokenizer.vocabulary
    chances = next_bytes(smol, vocabulary.bytes, vocabulary.special, prompt, tail)
    if letter:
        rare = min(letter, 1 - letter)
        assert chances[LETTERS].sum() == pytest.approx(letter, abs=min(rare, 0.01))
    choices = server.complete(prompt, n=40 if engine == "vllm" else 150, **DRAWS)["choices"]
    assert_healed_as(chances, vocabulary.bytes, vocabulary.special, prompt, choices)


TEXTS = [
    *("so the user said", "so then a tea", "so there was", "so the, dog", "so three", "so tea"),
    *("so a fox", "so and", "so once"),
    *("def add(a, b)", "def ad(x)", "def adder(x)", "def and(b)"),
    *("东 東京", "东 東方", "东 東 tea", "东 京都"),
]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A random model has no liking for its tokenizer's spellings, so this one learns some texts."""
    tokenizer = byte_fallback_tokenizer()
    folder = save_tiny_model(tmp_path_factory.mktemp("taught"), tokenizer, initializer_range=0.02)
    model = AutoModelForCausalLM.from_pretrained(folder)
    rows = [torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id]) for text in TEXTS]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        model(labels.clamp(0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.mark.lengthy
def test_a_sentencepiece_tokenizer(open_model, taught):
    right, vocabulary = reference(taught), files("byte-fallback").tokenizer.vocabulary
    with open_model(taught) as model:
        for prompt in ("so the", "so th", "so t", "so ", "def add", "def a", "东 東", "东 "):
            tail = len(right.encode(prompt)) - 1
            chances = next_bytes(right, vocabulary.bytes, vocabulary.special, prompt, tail)
            assert np.sort(chances)[-2] > 0.1
            choices = model.complete(prompt, n=300, **DRAWS).model_dump()["choices"]
            assert_healed_as(chances, vocabulary.bytes, vocabulary.special, prompt, choices)
