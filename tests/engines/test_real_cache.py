"""Cached scores equal a plain forward pass on a real engine, where its own cache sets traps."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import REGISTRY

from tests.support.reference import reference
from tests.support.wire import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(engine, open_model, tiny_model):
    """Room for about 600 tokens in the engine, and 1,500 in the score cache."""
    arguments = {"max_num_batched_tokens": 64}
    if engine == "vllm":
        arguments |= {
            "num_gpu_blocks_override": 20,
            "max_num_seqs": 16,
            "scheduler_reserve_full_isl": False,
        }
    else:
        arguments["kv_cache_mib"] = 0.3
    with open_model(tiny_model, arguments, max_model_len=512, score_cache_mib=0.04) as opened:
        yield opened


@pytest.fixture
def tokens(request):
    draws = random.Random(request.node.name)
    return lambda count: draws.choices(range(4, 370), k=count)


@pytest.fixture
def check(model, tiny_model):
    def checked(ids, top_k=1):
        reply = model.score(ids, logprobs=top_k)
        logprobs, right = reply.choices[0].logprobs, reference(tiny_model)
        assert_close(logprobs.token_logprobs, [None, *right.scores(ids)])
        best = right.logits(ids).log_softmax(-1)[:-1].topk(top_k).values.tolist()
        assert_close([list(top.values())[:top_k] for top in logprobs.top_logprobs[1:]], best)
        return reply.usage.prompt_tokens_details.cached_tokens

    return checked


@pytest.mark.parametrize("shared", [63, 64, 65, 96])
def test_prompts_that_part_around_a_block_border(check, tokens, shared):
    prefix = tokens(shared)
    assert check([*prefix, 5, *tokens(40)]) == 0
    assert check([*prefix, 6, *tokens(40)]) >= 32
    assert check([*prefix, 7]) >= 32


@pytest.mark.parametrize(("scored", "generated"), [(0, 100), (70, 130), (40, 300)])
def test_a_prefix_cached_by_generation_only(model, check, tokens, scored, generated):
    ids = tokens(generated + 10)
    if scored:
        check(ids[:scored])
    model.complete(ids[:generated], max_tokens=2)
    assert check(ids) < max(scored, 1) + 1


def test_a_seed_gives_one_text_whether_its_prompt_is_prefilled_in_chunks_or_cached(model, tokens):
    ids = tokens(300)
    cold, cached = (model.complete(ids, seed=1, ignore_eos=True) for _ in range(2))
    assert cached.usage.prompt_tokens_details.cached_tokens > 256
    assert cold.choices == cached.choices


def test_wider_after_narrower(check, tokens):
    ids = tokens(100)
    assert [check(ids, top_k) for top_k in (1, 5, 2)] == [0, 0, 100]


def test_eviction_from_the_engine(model, check, tokens):
    prefix = tokens(150)
    check(prefix + tokens(5))
    for _ in range(3):
        model.complete(tokens(400), max_tokens=1)
    assert check(prefix + tokens(5)) == 0


def test_eviction_from_the_store(model, check, tokens):
    prefix = tokens(150)
    check(prefix + tokens(5))
    for _ in range(5):
        check(tokens(50), top_k=20)
    assert check(prefix + tokens(5)) == 0


@pytest.mark.lengthy
def test_a_crowded_engine(engine, model, check, tokens):
    prefix = tokens(70)
    work = []
    for number in range(60):
        work.append((check, prefix + tokens(20 + 37 * number % 200)))
        if number % 3 == 0:
            work.append(
                (lambda ids: model.complete(ids, max_tokens=90, ignore_eos=True), tokens(90))
            )
    with ThreadPoolExecutor(12) as pool:
        assert len(list(pool.map(lambda job: job[0](job[1]), work))) == 80
    if engine == "vllm":
        samples = [sample for family in REGISTRY.collect() for sample in family.samples]
        assert sum(s.value for s in samples if s.name == "vllm:num_preemptions_total") > 0
