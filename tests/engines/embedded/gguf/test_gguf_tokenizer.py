"""Tokenizers that are built from a GGUF header. The expected tokens are llama.cpp's."""

import gguf
import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedTokenizerFast

from completiond import StartupError
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.gguf.tokenizer import FileTokenizer
from tests.support.gguf_files import save_gguf, save_header
from tests.support.plans import stock_tokenizer
from tests.support.servers import SMOL
from tests.support.tiny import save_tiny_model

pytestmark = pytest.mark.embedded
Kind = gguf.TokenType
BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>"
    for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)


def from_header(folder, kinds, family="llama", **keys):
    keys |= {"tokens": list(kinds), "token_type": [int(kind) for kind in kinds.values()]}
    keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    save_header(folder / "m.gguf", keys, family)
    return FileTokenizer(GgufFile(folder / "m.gguf"), len(kinds))


def sentencepiece(folder, more=(), **keys):
    kinds = {"<unk>": Kind.UNKNOWN, "<s>": Kind.CONTROL, "</s>": Kind.CONTROL}
    kinds |= {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["ea", "▁t", "▁tea", "tea", "▁▁", *"▁tea"], Kind.NORMAL) | dict(more)
    scores = [-float(number) for number in range(len(kinds))]
    return from_header(folder, kinds, model="llama", scores=scores, **keys)


def byte_level(folder, more=(), **keys):
    kinds = dict.fromkeys([*sorted(ByteLevel.alphabet()), "Hi"], Kind.NORMAL) | dict(more)
    return from_header(folder, kinds, model="gpt2", merges=["H i"], **{"pre": "qwen2"} | keys)


def split(tokenizer, text):
    return tokenizer.build().backend_tokenizer.encode(text).tokens


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        ({}, "tea tea", "<s> ▁tea ▁tea"),
        ({}, " tea", "<s> ▁ ▁tea"),
        ({}, "  tea ", "<s> ▁▁ ▁tea ▁"),
        ({}, "tea</s>tea", "<s> ▁tea </s> ▁tea"),
        ({}, "é", "<s> ▁ <0xC3> <0xA9>"),
        ({"add_space_prefix": False}, "tea tea", "<s> tea ▁tea"),
        ({"add_space_prefix": False}, "</s>tea", "<s> </s> tea"),
        ({"add_bos_token": False}, "tea", "▁tea"),
        ({"more": {"\n\n": Kind.USER_DEFINED}, "add_space_prefix": False}, "\n\nt", "<s> \n\n t"),
    ],
)
def test_spaces_in_sentencepiece(tmp_path, keys, text, tokens):
    assert split(sentencepiece(tmp_path, **keys), text) == tokens.split(" ")


def test_gemma_adds_no_space_though_ollama_does_not_say_so(tmp_path):
    tokenizer = sentencepiece(tmp_path, {"<start_of_turn>": Kind.CONTROL}, family="gemma3")
    assert split(tokenizer, "<start_of_turn>tea") == ["<s>", "<start_of_turn>", "tea"]


@pytest.mark.parametrize("kind", [Kind.CONTROL, Kind.USER_DEFINED])
@pytest.mark.parametrize("token", [USER, "<é>", "<two words>", "<▁>"])
def test_a_marker_keeps_its_id_however_it_is_spelt(tmp_path, kind, token):
    built = byte_level(tmp_path, {token: kind}).build()
    assert (built(f"Hi{token}").input_ids, len(built)) == ([256, 257], 258)


def test_a_normalizer(tmp_path):
    assert split(byte_level(tmp_path), "e\u0301") == ["e", "Ì", "ģ"]
    assert split(byte_level(tmp_path, **{"normalizer.nfc": True}), "e\u0301") == ["Ã", "©"]


@pytest.mark.parametrize("end", ["<|end_of_text|>", "<|end|>", "</s>", "<|eom_id|>", END])
def test_ends_that_are_known_by_their_spelling(tmp_path, end):
    kinds = dict.fromkeys(["<|eot_id|>", end, "<|start_header_id|>"], Kind.CONTROL)
    assert byte_level(tmp_path, kinds, eos_token_id=257).ends == [257, 258]


def test_an_html_tag_is_no_end(tmp_path):
    assert byte_level(tmp_path, {"</s>": Kind.NORMAL}).ends == []


def test_a_word_with_a_role_stays_a_word(tmp_path):
    assert not byte_level(tmp_path, padding_token_id=256).build().added_tokens_decoder


def test_only_a_marker_may_lack_an_embedding(tmp_path):
    """Ollama's Gemma 3 lists one for images."""
    byte_level(tmp_path, {"<image_soft_token>": Kind.USER_DEFINED})
    file = GgufFile(tmp_path / "m.gguf")
    assert len(FileTokenizer(file, 257).build()) == 257
    with pytest.raises(StartupError, match="258 tokens, and weights for 256"):
        FileTokenizer(file, 256)


def test_merges_of_tokens_that_it_lacks(tmp_path):
    tokenizer = from_header(tmp_path, {"a": Kind.NORMAL}, model="gpt2", pre="gpt-2", merges=["a b"])
    with pytest.raises(StartupError, match=r"merges.*tokenizer=NAME"):
        tokenizer.build()


@pytest.mark.slow
def test_a_chat_as_in_the_distills_of_deepseek_r1(open_model, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)
    markers = {"bos_token": BEGIN, "eos_token": END, "extra_special_tokens": [USER, ASSISTANT]}
    tokenizer.add_special_tokens(markers)
    tokenizer.chat_template = "{{ bos_token }}" + USER + "{{ messages[0].content }}" + ASSISTANT
    folder = save_tiny_model(tmp_path, tokenizer, "qwen2")
    keys = {"tokenizer.ggml.add_bos_token": True}
    path = save_gguf(folder, tmp_path / "m.gguf", split="deepseek-r1-qwen", keys=keys)
    with open_model(path) as model:
        (choice,) = model.score(f"{USER}Hi{ASSISTANT}", return_token_ids=True).choices
        files = model._service.model.files
        chat = files.reference.apply_chat_template([{"role": "user", "content": "Hi"}])
        assert model.complete(END, guided_choice=["東京"]).choices[0].text == "東京"
    expected = tokenizer.convert_tokens_to_ids([BEGIN, USER, "Hi", ASSISTANT])
    assert choice.prompt_token_ids == chat["input_ids"] == expected
    assert choice.text == f"{USER}Hi{ASSISTANT}"


@pytest.mark.slow
@pytest.mark.parametrize("adds_space", [True, False])
def test_spaces_survive_an_echo_and_a_constraint(open_model, tmp_path, adds_space):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    keys = {"tokenizer.ggml.add_space_prefix": adds_space}
    with open_model(save_gguf(folder, tmp_path / "m.gguf", keys=keys)) as model:
        ids = model.score("  the tea", return_token_ids=True).choices[0].prompt_token_ids
        assert model.score(ids[1:]).choices[0].text == "  the tea"
        assert model.complete("a", guided_choice=[" the 🍵"]).choices[0].text == " the 🍵"
