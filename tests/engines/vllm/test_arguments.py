"""Our configs and defaults through this version's own parser."""

import pytest

from completiond.core.errors import CompletionError, StartupError
from completiond.core.planning.plan import PLAIN, Sampling
from completiond.engines.vllm.processors import (
    check_without_processor,
    logits_processors,
    why_no_processor,
)
from completiond.engines.vllm.startup.arguments import parse_arguments
from completiond.engines.vllm.startup.configuration import engine_config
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
        ({"logprobs_mode": "raw_logits"}, "not logits"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(StartupError, match=words):
        parse_arguments({"model": model} | options)


def test_an_argument_that_makes_scores_wrong_is_refused(model):
    with pytest.raises(StartupError, match="kv_sharing_fast_prefill"):
        engine_config(parse_arguments({"model": model, "kv_sharing_fast_prefill": True}))


def test_nested_and_boolean_values(model):
    options = {"hf_overrides": {"a": 1}, "enable_prefix_caching": False, "hf_token": True}
    parsed = parse_arguments({"model": model, "compilation_config.mode": 0} | options)
    assert {name: getattr(parsed, name) for name in options} == options
    assert parsed.structured_outputs_config.backend == "guidance"


def test_our_logits_processor_follows_the_operators_where_it_can_run(model):
    ours = "completiond.engines.vllm.processor_v2:Samplers"
    config = engine_config(parse_arguments({"model": model, "logits_processors": ["their:One"]}))
    assert (logits_processors(config), why_no_processor(config)) == (["their:One", ours], None)

    config.parallel_config.distributed_executor_backend = "ray"
    assert logits_processors(config) == ["their:One"]
    assert ours in why_no_processor(config)
    config.model_config.logits_processors = [ours]
    assert (logits_processors(config), why_no_processor(config)) == ([ours], None)


def test_without_our_processor_too_many_allowed_ids_are_refused():
    check_without_processor(Sampling(allowed_token_ids=range(1024)), PLAIN, "here")
    with pytest.raises(CompletionError, match="`allowed_token_ids` with over 1024 ids"):
        check_without_processor(Sampling(allowed_token_ids=range(1025)), PLAIN, "here")
