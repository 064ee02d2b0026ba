"""The CPU kernels, each against plain torch."""

from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from transformers.activations import ACT2FN

from completiond.engines.embedded.cpu import elementwise, jit, layers, program
from completiond.engines.embedded.cpu.products import matmul
from completiond.engines.embedded.forward.layout import Span
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.loading.options import Options, load_config
from tests.support.architectures import ARCHITECTURES, save_architecture

pytestmark = [pytest.mark.embedded, pytest.mark.slow]


def load(name, **arguments):
    options = Options(model=name, kv_cache_mib=8, **arguments)
    return LoadedModel(options, load_config(options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (600, 1500)])
def test_products_of_every_height(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(dtype).float(), torch.randn(outputs)
    layer, x = (
        layers.PackedLinear(matmul.FloatMatrix(weight), bias, dtype),
        torch.randn(130, inputs),
    )
    assert layer.matrix._planes[0].dtype == dtype
    assert torch.equal(layer.matrix.rows(torch.arange(outputs)), weight)
    whole = layer(x)
    torch.testing.assert_close(whole, x @ weight.T + bias, atol=1e-3, rtol=0)
    for height in range(110):  # Past a whole block, since many rows read weights in another way.
        assert torch.equal(layer(x[5 : 5 + height]), whole[5 : 5 + height])


def test_a_product_writes_nothing_beside_its_output():
    room, run = torch.zeros(5, 64), program.Program()
    matrix = matmul.FloatMatrix(torch.ones(33, 2))
    matrix.multiply(run, torch.tensor([1, 3]), torch.ones(5, 2), room[:, :33], torch.ones(33))
    run.run()
    assert room[1:4, :33].sum() == room.sum() == 3 * 33 * 3


@pytest.mark.parametrize("name", elementwise.ACTIVATIONS)
def test_activations(name):
    x = torch.cat((torch.linspace(-12, 12, 1001), torch.tensor([-1e4, -99, 99, 1e4, torch.nan])))
    got, run = x[None].clone(), program.Program()
    run.add(elementwise.activate, torch.tensor([0, 1]), 1, got, width=len(x), name=name)
    run.run()
    torch.testing.assert_close(got[0], ACT2FN[name](x), atol=2e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        *((name, "float32", 1e-3) for name in ARCHITECTURES),
        ("llama odd-sizes", "float16", 0.1),
        ("llama odd-sizes", "bfloat16", 0.8),
    ],
)
@torch.inference_mode()
def test_the_plain_path_agrees(tmp_path, monkeypatch, name, dtype, tolerance):
    folder = save_architecture(tmp_path, name)
    fused = load(folder, dtype=dtype)
    monkeypatch.setattr(program, "AVAILABLE", False)
    plain = load(folder)
    assert (fused.deterministic, plain.deterministic) == (True, False)
    one, other = np.random.default_rng(0).permutation(400).reshape(2, -1)
    other[:40] = one[:40]
    for spans in (
        [Span(one, 0, 150)],
        [Span(other, 40, 75), Span(one, 150, 151)],
        [Span(other, 75, 76), Span(one, 151, 152)],
    ):
        ids = [100 + at for span in spans for at in range(span.start, span.end)]
        rows = list(range(0, len(ids), 2))
        got, expected = (model.forward(ids, spans, rows) for model in (fused, plain))
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@torch.inference_mode()
def test_every_kernel_compiles_for_arm64(tmp_path, monkeypatch, dtype):
    """With no library call but `usleep`, since nothing would be there to link it to."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    model, listings = load(save_architecture(tmp_path, "gpt_neox"), dtype=dtype), set()

    def list_assembly(text):
        listings.add(machine.emit_assembly(llvm.parse_assembly(text)))
        return 0

    monkeypatch.setattr(jit, "ARM", True)
    monkeypatch.setattr(jit, "_machine_code", list_assembly)
    monkeypatch.setattr(program, "_compile", cache(program._compile.__wrapped__))
    model.decoder.remove_adapter("none")  # It records the program anew.
    program._worker.__wrapped__()
    calls = {line.split()[1] for text in listings for line in text.splitlines() if "\tbl\t" in line}
    assert calls == {"usleep"}
    assert "fmla" in "".join(listings)


@torch.inference_mode()
def test_what_would_corrupt_memory_is_refused(tiny_model):
    model = load(tiny_model)
    good = Span(np.arange(2), 0, 2)
    for ids, span, rows, words in (
        ([1, 2], good._replace(slots=np.array([0, model.slots])), [], "outside the pool"),
        ([1, 2], good._replace(slots=np.array([-1, 0])), [], "outside the pool"),
        ([1, 2], good._replace(start=1, end=3), [], "do not hold positions"),
        ([1], good, [], "one position for each token"),
        ([1, model.vocab_size], good, [], "outside the embedding"),
        ([1, 2], good, [2], "outside the step"),
    ):
        with pytest.raises(ValueError, match=words):
            model.forward(ids, [span], rows)
    graph, x = model.decoder._graph, torch.zeros(64, 64)
    with pytest.raises(ValueError, match=r"a sum cannot take rows of \[64\] and \[8\]"):
        graph.add(x, x[:, :8])
    with pytest.raises(ValueError, match="only contiguous rows"):
        graph.add(x, x.T)
    with pytest.raises(ValueError, match="silu cannot take"):
        graph.activate("silu", x, x[:, :8])
