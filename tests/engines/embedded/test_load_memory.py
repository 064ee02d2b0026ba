"""A load holds about one copy of the weights."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.support.plans import stock_tokenizer
from tests.support.tiny import tiny_sizes

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
SCRIPT = """
import re, sys, torch
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.loading.options import Options, load_config

for name in sys.argv[1:]:
    with torch.inference_mode():
        LoadedModel(options := Options(model=name), load_config(options))
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only there are a file's pages given up.")
def test_the_peak_grows_by_little_more_than_the_checkpoint(tiny_model, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(**tiny_sizes(stock_tokenizer("byte-fallback")) | sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.zero_()
    model.save_pretrained(tmp_path)
    command = [sys.executable, "-c", SCRIPT, tiny_model, tmp_path]
    before, after = map(int, subprocess.check_output(command, timeout=300).split())
    assert 0.7 < (after - before) * 1024 / (tmp_path / "model.safetensors").stat().st_size < 1.4
