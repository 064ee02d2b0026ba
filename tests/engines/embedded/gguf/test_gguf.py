"""GGUF files, against transformers on the same file or on the checkpoint that it was made of."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import completiond
from completiond import StartupError
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.cpu.layers import PackedLinear
from completiond.engines.embedded.cpu.products.formats import FORMATS
from completiond.engines.embedded.cpu.products.matmul import FloatMatrix
from completiond.engines.embedded.cpu.products.quantized import QuantizedMatrix
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.service.loading.source import locate_model
from completiond.settings import Settings
from tests.support.adapters import save_adapter
from tests.support.gguf_files import Type, quantize, save_gguf, save_header
from tests.support.plans import stock_tokenizer
from tests.support.reference import Reference, reference
from tests.support.servers import SMOL
from tests.support.tiny import TEMPLATE, save_tiny_model
from tests.support.wire import assert_close

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
IDS = list(range(20, 90))
_SHORT = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA_3 = _SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA_3, "attention_bias": True},
    "qwen2": {"rope_parameters": _SHORT | {"rope_type": "yarn"}},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 48},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 30, "query_pre_attn_scalar": 32},
}


def scores(opened, **fields):
    return opened.score(IDS, **fields).choices[0].logprobs.token_logprobs[1:]


@pytest.fixture(scope="module")
def tiny_file(tiny_model, tmp_path_factory):
    return save_gguf(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_as_exact_as_its_widened_weights_in_any_batch(name):
    torch.manual_seed(0)
    inputs = 59 * 32 if FORMATS[name].block == 32 else 2048  # The last word may be part empty.
    data = quantize(np.random.default_rng(0).standard_normal((600, inputs), np.float32), name)
    weight = torch.from_numpy(gguf.dequantize(data, Type[name]))
    matrix, x, bias = (
        QuantizedMatrix(FORMATS[name], data),
        torch.randn(130, inputs) + 1,
        torch.randn(600),
    )
    assert sum(plane.nbytes for plane in matrix._planes) < 1.15 * data.nbytes
    assert torch.equal(matrix.rows(torch.arange(600)), weight)
    layer, wide = (PackedLinear(m, bias, torch.float32) for m in (matrix, FloatMatrix(weight)))
    whole = layer(x)
    right = x.double() @ weight.double().T + bias
    assert (whole - right).abs().max() < 2 * (wide(x) - right).abs().max()
    for height in range(1, 110):  # Past a whole block, since many rows read levels in another way.
        assert torch.equal(layer(x[5 : 5 + height]), whole[5 : 5 + height])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_its_checkpoint(open_model, tmp_path, name):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), name, **FAMILIES[name])
    right = Reference(folder)
    for weight in right.model.requires_grad_(False).parameters():
        if weight.ndim == 1:  # Ones and zeros would hide a mix-up.
            weight += torch.randn_like(weight) / 5
    right.model.save_pretrained(folder)
    with open_model(save_gguf(folder, tmp_path / "m.gguf", ["BF16"]), deterministic=True) as model:
        assert_close(scores(model), right.scores(IDS))


@pytest.mark.parametrize("kernels", [True, False])
def test_mixed_formats_equal_transformers(open_model, tmp_path, monkeypatch, caplog, kernels):
    monkeypatch.setattr(program, "AVAILABLE", kernels)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    sizes["initializer_range"] = 0.05
    folder = save_tiny_model(tmp_path / "model", stock_tokenizer("byte-fallback"), **sizes)
    path = save_gguf(folder, tmp_path / "m.gguf", ["Q6_K", "Q2_K", "F16", *FORMATS])
    right = Reference(folder)
    right.model = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    with open_model(path, deterministic=kernels) as model:
        assert_close(scores(model), right.scores(IDS), tolerance=1e-3)
    assert ("The Q2_K weights" in caplog.text) == kernels
    assert "are widened" in caplog.text


def test_its_own_tokenizer_and_chat_template(open_model, tiny_model, tiny_file):
    text = "the quick brown fox said 東京 🍵"
    with open_model(tiny_file) as model:
        (choice,) = model.score(text, return_token_ids=True).choices
        assert model._service.model.files.chat_template == TEMPLATE
    assert (choice.text, choice.prompt_token_ids) == (text, reference(tiny_model).encode(text))


def test_arrays_in_a_header_are_read_on_demand(tmp_path):
    arrays = {"nested": [[1, 2], [3]], "texts": ["a", "東京"], "one": [0.5]}
    file = GgufFile(Path(save_header(tmp_path / "m.gguf", arrays | {"last": 7})))
    assert (file.metadata["last"], "one" in file.metadata) == (7, False)
    assert {name: file.read_array(name) for name in file.arrays} == arrays


def test_a_byte_level_tokenizer_with_several_ends(open_model, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)
    path = save_gguf(save_tiny_model(tmp_path, tokenizer), tmp_path / "m.gguf")
    text = "<|im_start|>In  1984,\n\n  12 naïve cats' 東京<|im_end|>"
    with open_model(path) as model:
        (choice,) = model.score(text, return_token_ids=True).choices
        assert model._service.model.files.tokenizer.eos_ids == (0, 2)
    assert choice.prompt_token_ids == tokenizer(text).input_ids


def test_an_adapter(open_model, tiny_model, tiny_file, tmp_path):
    merged = save_adapter(tiny_model, tmp_path)
    with open_model(tiny_file, adapters={"tuned": str(tmp_path)}, aliases=[tiny_model]) as model:
        assert_close(scores(model, model="tuned"), merged.scores(IDS))


def zeroed(data, start, end):
    return data[:start] + bytes(len(data[start:end])) + data[end:]


def moved(data, offset):
    """The entry of a tensor with one dimension ends with its offset."""
    name = b"blk.1.ffn_norm.weight"
    at = data.index(name) + len(name) + 4 + 8 + 4
    return data[:at] + offset.to_bytes(8, "little") + data[at + 8 :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:10], "is cut short"),
        (lambda data: data[:3000], "is cut short"),
        (lambda data: data[:-100], "is cut short"),
        (lambda data: zeroed(data, len(data) // 2, len(data)), "has zeros in place of the weights"),
        (lambda data: zeroed(data, 2**16, 2**16 + 2**13), "zeros in place of .* token_embd"),
        (lambda data: zeroed(data, len(data) - 2**13, len(data)), "zeros in place of .* output"),
        (lambda data: zeroed(data, 3000, len(data)), "cannot be read|has no"),
        (lambda data: moved(data, 64), "ffn_norm.weight. is at offset 64"),
        (lambda data: moved(data, 2**64 - 32), "ffn_norm.weight. is at offset 1844"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: b"GGUF\x63" + data[5:], "cannot be read as GGUF: .* version 99"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data.replace(b"block_count", b"block_xount"), "has no llama.block_count"),
    ],
)
def test_a_damaged_file(open_model, tiny_file, tmp_path, damage, words):
    (path := tmp_path / "m.gguf").write_bytes(damage(Path(tiny_file).read_bytes()))
    with pytest.raises(StartupError, match=words):
        open_model(str(path))


def test_zeros_that_belong_to_a_model(open_model, tiny_model, tmp_path):
    right = Reference(tiny_model)
    model = right.model.requires_grad_(False)
    model.model.layers[1].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.up_proj.weight[40:60] = 0
    model.model.layers[0].mlp.down_proj.weight[:, -20:] = 0
    model.lm_head.weight[-5:] = 0
    model.save_pretrained(tmp_path)
    stock_tokenizer("byte-fallback").save_pretrained(tmp_path)
    with open_model(save_gguf(tmp_path, tmp_path / "m.gguf")) as opened:
        assert_close(scores(opened), right.scores(IDS))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "clip"}, "of the family .clip"),
        ({"change": lambda t: t.pop("blk.1.ffn_up.weight")}, "no weights for blk.1.ffn_up"),
        ({"change": lambda t: t.update(more=t["output.weight"])}, "not served: .more"),
        ({"change": lambda t: t.update({"output.weight": t["output.weight"][1:]})}, "the shape"),
    ],
)
def test_a_foreign_file(open_model, tiny_model, tmp_path, options, words):
    with pytest.raises(StartupError, match=words):
        open_model(save_gguf(tiny_model, tmp_path / "m.gguf", **options))


@pytest.mark.parametrize("split", ["llama-bpe", "unheard-of"])
def test_only_an_unknown_way_to_split_needs_the_original_tokenizer(tmp_path, split):
    folder = save_tiny_model(tmp_path, PreTrainedTokenizerFast.from_pretrained(SMOL))
    path = save_gguf(folder, tmp_path / "m.gguf", split=split)
    if split == "unheard-of":
        with pytest.raises(StartupError, match="tokenizer=NAME"):
            locate_model(Settings(model=path))
    named = {"tokenizer": SMOL} if split == "unheard-of" else {}
    assert locate_model(Settings(model=path, engine_args=named)).gguf


def test_wrong_ways_to_name_one(open_model, tiny_file, tmp_path):
    with pytest.raises(StartupError, match="There is no file"):
        open_model(str(tmp_path / "absent.gguf"))
    with pytest.raises(StartupError, match=r"Name a file in it, as in .*tiny-F32"):
        open_model(str(Path(tiny_file).parent))
    with pytest.raises(StartupError, match="needs the embedded engine"):
        completiond.Model(tiny_file, engine="vllm")
    with pytest.raises(StartupError, match="`weights_dir` needs a model with"):
        open_model(tiny_file, training=True, weights_dir=tmp_path)
