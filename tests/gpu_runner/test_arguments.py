"""Our configs and defaults through this version's own parser."""

import pytest

from completiond.core.errors import StartupError
from completiond.engines.vllm.arguments import parse_arguments
from completiond.settings import load_settings
from tests.support.servers import ROOT

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_every_config_reaches_vllm_as_written(path, model):
    options = load_settings({"model": model}, path).engine_options()
    if path.stem == "laptop":
        with pytest.raises(StartupError, match="kv_cache_mib"):
            parse_arguments(options)
    else:
        parsed = parse_arguments(options)
        assert {name: getattr(parsed, name) for name in options} == options


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_paralel_size": 2}, "tensor_parallel_size"),
        ({"max_num_seqs": "many"}, "many"),
        ({"logprobs_mode": "raw_logits"}, "raw_logprobs"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(StartupError, match=words):
        parse_arguments({"model": model} | options)


def test_nested_and_boolean_values(model):
    options = {"hf_overrides": {"a": 1}, "enable_prefix_caching": False, "hf_token": True}
    parsed = parse_arguments({"model": model, "compilation_config.mode": 0} | options)
    assert {name: getattr(parsed, name) for name in options} == options
    assert parsed.structured_outputs_config.backend == "guidance"
