import random
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow
STORY = "Once upon a time"


def test_a_seed_repeats_and_others_differ(server):
    seeds = [0, 1, -2, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
    with ThreadPoolExecutor(14) as pool:
        choices = list(pool.map(lambda seed: server.choice(STORY, seed=seed), seeds * 2))
    texts = [choice["text"] for choice in choices]
    assert [choice["seed"] for choice in choices] == seeds * 2
    assert texts[:7] == texts[7:]
    assert len(set(texts)) == 7


@pytest.mark.parametrize("seed", [None, -1])
def test_unseeded_choices_differ_and_can_be_replayed(server, seed):
    choices = server.complete([STORY, STORY], n=2, seed=seed, ignore_eos=True)["choices"]
    assert len({choice["text"] for choice in choices}) == 4
    assert all(0 <= choice["seed"] < 2**53 for choice in choices)
    for choice in choices[1::2]:
        assert server.choice(STORY, seed=choice["seed"], ignore_eos=True)["text"] == choice["text"]


def test_place_in_a_batch_does_not_matter(server):
    first, _, last = server.complete([STORY, "Other", STORY], seed=3)["choices"]
    assert first["text"] == last["text"]


def test_greedy_with_n(server):
    choices = server.complete(STORY, temperature=0, n=3, max_tokens=6)["choices"]
    assert [choice["text"] for choice in choices] == [choices[0]["text"]] * 3


def test_replays_under_changing_load_give_one_text(server, engine):
    draws, count = random.Random(0), 200 if engine == "embedded" else 30
    prompt = "The lighthouse keeper opened the log and wrote down what he had seen that night:"
    requests = [
        {"prompt": prompt, "seed": 11, "top_p": 0.95, "max_tokens": 8, "logprobs": 2}
    ] * count
    for _ in range(count // 4):
        ids = [draws.randrange(100, 40000) for _ in range(draws.randrange(1, 60))]
        other = {"prompt": ids, "max_tokens": draws.randrange(12), "echo": True, "logprobs": 2}
        requests.insert(draws.randrange(len(requests)), other)
    replays, half = [], count // 2
    for clients, start, end in ((1, 0, 3), (5, 3, 13), (17, 13, half), (48, half, None)):
        with ThreadPoolExecutor(clients) as pool:
            choices = pool.map(lambda fields: server.choice(**fields), requests[start:end])
        replays += [choice for choice in choices if choice["seed"] == 11]
    assert len(replays) == count
    for field in ("text", "logprobs") if engine == "embedded" else ("text",):
        assert [replay[field] for replay in replays] == [replays[0][field]] * count
