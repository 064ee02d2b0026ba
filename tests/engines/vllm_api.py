"""Run by test_vllm_api.py, in a process that imports the vLLM in question. Starts no engine."""

import dataclasses
import inspect
import sys

import pytest
import vllm
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.logprobs import append_logprobs_for_next_position, create_prompt_logprobs
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.metrics.stats import RequestStateStats

from completiond.core.constraint import Constraint
from completiond.core.errors import StartupError
from completiond.core.plan import Sampling
from completiond.engines.progress import Progress
from completiond.engines.vllm import engine, scoring
from completiond.engines.vllm.arguments import parse_arguments
from completiond.engines.vllm.params import sampling_params
from completiond.settings import load_settings
from tests.support.servers import ROOT

assert vllm.__version__.startswith(sys.argv[1]), vllm.__version__
is_newest = sys.argv[1] == "0.35"

configs = [load_settings({}, path) for path in sorted(ROOT.glob("configs/*.toml"))]
for settings in (each for each in configs if each.engine == "vllm"):
    parsed = parse_arguments(settings.engine_options())
    assert {
        name: getattr(parsed, name) for name in settings.engine_options()
    } == settings.engine_options()
for options, words in (
    ({"tensor_paralel_size": 2}, "tensor_parallel_size"),
    ({"max_num_seqs": "many"}, "many"),
    ({"logprobs_mode": "raw_logits"}, "raw_logprobs"),
):
    with pytest.raises(StartupError, match=words):
        parse_arguments(options)
nested = parse_arguments(
    {"hf_overrides": {"a": 1}, "enable_prefix_caching": False, "compilation_config.mode": 0}
)
assert (nested.hf_overrides, nested.enable_prefix_caching) == ({"a": 1}, False)
assert nested.structured_outputs_config.backend == "guidance"

model = parse_arguments({"model": "distilbert/distilgpt2"}).create_model_config()
assert (model.get_vocab_size(), model.max_model_len, model.max_logprobs) == (50257, 1024, 20)
scorer, fixed = (
    scoring.Scorer(1024, 16, is_newest),
    {"detokenize": False, "flat_logprobs": True, "skip_clone": True},
)
for params in (
    sampling_params(
        Sampling(logit_bias={1: 1.0}, logprobs=2, stop_ids=frozenset({3})), 4, -(2**63)
    ),
    sampling_params(Sampling(constraint=Constraint("choice", '["a"]', "")), 4, None),
    scorer._params(list(range(50)), 20, 49, 2, True),
):
    vllm.SamplingParams(**fixed, **params).verify(model, None, None, None)
assert ("prompt_logprob_start" in params) == is_newest

flat = create_prompt_logprobs(True)
flat.append(None)
append_logprobs_for_next_position(flat, [7, 8], [-2.0, -1.0], [None, None], 2, 1)
assert scoring._rows(flat, 1).tokens() == [(7, -2.0, ((8, -1.0),))]

llm = engine.AsyncLLM
inspect.signature(llm.from_vllm_config).bind(
    0, usage_context=0, stat_loggers=0, enable_log_requests=0
)
inspect.signature(llm.generate).bind(
    0, engine.tokens_input([1], cache_salt="a"), 0, "", data_parallel_rank=0
)
inspect.signature(llm.shutdown).bind(0, timeout=0)
engine._Heartbeat([Progress()], None, 0).record(None, None, mm_cache_stats=None, engine_idx=0)
for kind, names in (
    (llm, "errored tokenizer"),
    (VllmConfig, "device_config speculative_config structured_outputs_config"),
    (ModelConfig, "dtype quantization"),
    (ParallelConfig, "local_engines_only data_parallel_size worker_extension_cls"),
    (SchedulerConfig, "max_num_seqs max_num_batched_tokens"),
    (CacheConfig, "block_size"),
    (CompletionOutput, "token_ids logprobs finish_reason"),
    (RequestStateStats, "num_preemptions"),
):
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    assert set(names.split()) <= {*dir(kind), *fields}, kind
assert {"prompt_logprobs", "num_cached_tokens", "metrics"} <= set(
    inspect.signature(RequestOutput).parameters
)
