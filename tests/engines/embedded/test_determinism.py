"""On the CPU a token's logprobs are the same floats under any schedule. Every test uses `==`."""

import asyncio
import os
import random
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from completiond import StartupError
from completiond.core.planning.plan import CacheNamespace, Sampling
from completiond.engines.base import Adapter, GenerateRequest, ScoreRequest
from completiond.engines.embedded.cpu.decoder import FusedDecoder
from completiond.engines.embedded.cpu.layers import PackedLinear
from completiond.engines.embedded.engine import EmbeddedEngine
from completiond.engines.embedded.forward.runner import run
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.loading.options import Options, load_config
from completiond.engines.embedded.sampler import Sampler
from completiond.engines.embedded.scheduling.drafts import Drafter
from completiond.engines.embedded.scheduling.scheduler import Scheduler, Sequence
from completiond.engines.embedded.scheduling.tasks import Generation, Scoring
from tests.support.architectures import ARCHITECTURES, save_architecture
from tests.support.plans import files
from tests.support.servers import SMOL

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
SAMPLING = Sampling(logprobs=3)


@pytest.fixture(autouse=True)
def _own_threads_and_no_gradients():
    threads = torch.get_num_threads()
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)


def load(name, dtype):
    options = Options(model=name, dtype=dtype, kv_cache_mib=64)
    return LoadedModel(options, load_config(options))


def add_adapter(model, folder, rank):
    weights, layers = {}, []
    for name, layer in model._model.named_modules():
        if isinstance(layer, PackedLinear) and layer is not model._model.get_output_embeddings():
            layers.append(name)
            key = f"base_model.model.{name}"
            weights[f"{key}.lora_A.weight"] = torch.randn(rank, layer.matrix.inputs)
            weights[f"{key}.lora_B.weight"] = torch.randn(layer.matrix.outputs, rank) / 50
    save_file(weights, folder / "adapter_model.safetensors")
    model.decoder.add_adapter(Adapter(f"rank {rank}", folder, layers))


def generating(ids, adapter, count):
    namespace = CacheNamespace(adapter=adapter)
    sampler = Sampler(GenerateRequest(ids, namespace, SAMPLING, count, len(ids)), None)
    task = Generation(SAMPLING, sampler)
    return Sequence(list(ids), len(ids) + count - 1, len(ids), namespace, task, Drafter(4))


def scoring(ids, namespace, start):
    return Sequence(
        ids[:-1], len(ids) - 1, start, namespace, Scoring(SAMPLING.logprobs, ids[-1], b"")
    )


def finish(model, scheduler, sequences, draws):
    """Sequences arrive at random steps, and each step has its own number of threads."""
    waiting = list(sequences)
    while waiting or not scheduler.idle:
        for _ in range(min(draws.choice([0, 1, 3, 64]), len(waiting))):
            scheduler.add(waiting.pop())
        torch.set_num_threads(draws.choice([1] * 6 + [2, 3]))
        if batch := scheduler.schedule():
            run(model, scheduler, batch)


def alone(model, ids, namespace):
    """Each token after the first, scored in one step on one thread."""
    scheduler = Scheduler(model.slots, 1, len(ids))
    scheduler.add(sequence := scoring(ids, namespace, 1))
    torch.set_num_threads(1)
    run(model, scheduler, scheduler.schedule())
    return sequence.task.results[0].rows.tokens()


def assert_any_schedule_equals_alone(model, draws, adapters, most):
    stem, prompts = draws.choices(range(300), k=50), []
    for _ in range(draws.choice([1, 3, most])):
        own = draws.choices(range(300), k=draws.randint(2, 20))
        prompts.append((stem[: draws.choice([0, 7, 33, 50])] + own, draws.choice(adapters)))
    generated = [generating(ids, adapter, draws.randint(1, 8)) for ids, adapter in prompts]
    scored = [
        scoring(ids, CacheNamespace(adapter=adapter), draws.randrange(1, len(ids)))
        for ids, adapter in prompts
    ]
    # The least memory holds one long sequence, so that others are preempted and prefixes evicted.
    limits = (
        draws.choice([96, 200, model.slots]),
        draws.choice([2, 64]),
        draws.choice([5, 23, 512]),
    )
    everyone = draws.sample(generated + scored, 2 * len(prompts))
    finish(model, Scheduler(*limits), everyone, draws)
    for (ids, _), generation, score in zip(prompts, generated, scored, strict=True):
        tokens = [step.tokens[0] for step in generation.task.results]
        expected = alone(model, ids + [token.id for token in tokens], generation.namespace)
        rows = score.task.results[0].rows.tokens()
        assert rows + tokens == expected[-len(rows + tokens) :]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_schedule(tmp_path, name, dtype):
    model = load(save_architecture(tmp_path, name), dtype)
    assert model.deterministic
    ids = list(range(40))
    before = alone(model, ids, CacheNamespace())
    for rank in (3, 40):
        add_adapter(model, tmp_path, rank)
    assert alone(model, ids, CacheNamespace()) == before
    assert alone(model, ids, CacheNamespace(adapter="rank 3")) != before

    @settings(max_examples=4)
    @given(st.integers(0, 2**32))
    def holds(seed):
        draws = random.Random(f"{name} {dtype} {seed}")
        assert_any_schedule_equals_alone(model, draws, [None, "rank 3", "rank 40"], 33)

    holds()


@pytest.mark.parametrize(("name", "dtype"), [(SMOL, "bfloat16"), ("openai-community/gpt2", "auto")])
def test_real_models(name, dtype):
    model = load(name, dtype)
    for seed in range(2):
        assert_any_schedule_equals_alone(model, random.Random(seed), [None], 4)


def test_1000_replays_of_64_tokens_under_changing_load(tiny_model):
    draws, prompt = random.Random(0), list(range(30, 70))
    arguments = {"model": tiny_model, "kv_cache_mib": 2}
    engine = EmbeddedEngine(arguments, lambda: files(tiny_model).tokenizer)

    async def client(count):
        replays = []
        for _ in range(count):
            other = draws.choices(range(300), k=draws.randint(2, 90))
            await engine.score(ScoreRequest(other, CacheNamespace(), 1, len(other), 1))
            namespace = CacheNamespace(draws.choice([None, str(draws.random())]))
            request = GenerateRequest(prompt, namespace, Sampling(logprobs=0), 64, 11)
            replays.append(tuple([step.tokens[0] async for step in engine.generate(request)]))
        return replays

    async def crowds():
        found = []
        for clients, each in ((1, 4), (4, 4), (18, 10), (80, 10)):
            for replays in await asyncio.gather(*(client(each) for _ in range(clients))):
                found += replays
        return found

    try:
        replays = asyncio.run(crowds())
    finally:
        engine.close()
    assert (len(replays), len(replays[0])) == (1000, 64)
    assert replays == [replays[0]] * 1000


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="No wider vectors.")
def test_with_torch_held_to_avx2():
    tests = [
        f"{__file__}::test_{name}"
        for name in ("any_schedule", "1000_replays_of_64_tokens_under_changing_load")
    ]
    chosen = "(odd-sizes and bfloat16) or (gpt2 and float32) or replays"
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen]
    env = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert (ended.returncode, "3 passed" in ended.stdout) == (0, True), ended.stdout


def test_the_check_at_load_sees_one_changed_bit(open_model, tiny_model, monkeypatch, caplog):
    forward = FusedDecoder.forward
    open_model(tiny_model, deterministic=True).close()

    def by_batch(decoder, ids, spans, rows):
        logits = forward(decoder, ids, spans, rows)
        return logits.nextafter(2 * logits) if len(spans) > 1 else logits

    monkeypatch.setattr(FusedDecoder, "forward", by_batch)
    with pytest.raises(StartupError, match="`deterministic` is set"):
        open_model(tiny_model, deterministic=True)
    assert "not the same alone" in caplog.text
