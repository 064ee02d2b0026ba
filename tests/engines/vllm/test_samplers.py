"""The shared samplers as a logits processor of the GPU's runner."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.awkward import IMPOSSIBLE
from tests.support.sampling import as_sampling, assert_certain_cases, distribution
from tests.support.wire import refusal

PROMPT = [1, *[300, 301, 302] * 3]
GREEDY = {"temperature": 0, "return_token_ids": True}


def test_each_sampler_in_a_mixed_batch(runner, right):
    assert_certain_cases(runner, right, PROMPT, 4)


def test_a_breaker_of_several_tokens_is_found_on_the_device(runner, right):
    """The loop would be broken at once, if its last two tokens did not spell the breaker."""
    loop = right.tokenizer.encode("xyz", add_special_tokens=False)[-3:]
    fields = {"allowed_token_ids": [loop[0], 300], "logit_bias": {loop[0]: 30}, "max_tokens": 1}
    fields |= {"dry_multiplier": 100, **GREEDY}
    picks = [
        runner.choice(loop * 3, dry_sequence_breakers=[text], **fields)["token_ids"]
        for text in ("yz", "qz!")
    ]
    assert picks == [[loop[0]], [300]]


def test_history_outlasts_chunked_prefill_and_preemption(runner, right, tokens):
    """Each of three sequences grows into a fourth block, and the cache has eleven."""
    fields = {"allowed_token_ids": [300, 301, 302], "frequency_penalty": 2, "temperature": 0}
    fields |= {"dry_multiplier": 1, "dry_sequence_breakers": []}
    prompts = [tokens(86) + PROMPT[1:] for _ in range(3)]
    before = runner.metric("vllm:num_preemptions_total")
    choices = runner.complete(prompts, max_tokens=16, **fields | GREEDY)["choices"]
    assert runner.metric("vllm:num_preemptions_total") > before
    for prompt, choice in zip(prompts, choices, strict=True):
        for at, token in enumerate(choice["token_ids"]):
            ids = prompt + choice["token_ids"][:at]
            logits = right.logits(ids)[-1].tolist()
            assert distribution(logits, as_sampling(fields), ids, at)[token] == 1


def test_no_token_left_is_a_clear_error(runner):
    cases = [
        {"allowed_token_ids": [300], "custom_token_bans": [300], "top_p": 0.9},
        {"allowed_token_ids": [IMPOSSIBLE], "temperature": 0},
        {"allowed_token_ids": [2], "min_tokens": 1},
        {"allowed_token_ids": [300], "guided_regex": "[0-9]"},
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = pool.map(lambda fields: runner.post(prompt=PROMPT, max_tokens=2, **fields), cases)
    assert [refusal(reply)["code"] for reply in replies] == ["no_token_left"] * len(cases)
    assert runner.health() == "ready"


def test_token_healing_takes_the_likeliest_token_that_covers_the_space(runner, right):
    pieces = right.tokenizer.convert_ids_to_tokens(range(len(right.tokenizer)))
    logits = right.logits(right.encode("the quick"))[-1]
    spaced = [token for token, piece in enumerate(pieces) if piece[0] == "▁" or piece == "<0x20>"]
    best = pieces[max(spaced, key=lambda token: logits[token])]
    assert best[0] == "▁" != best
    choice = runner.choice("the quick ", token_healing=True, max_tokens=1, temperature=0)
    assert choice["text"] == best[1:]


def test_a_banned_string_is_drawn_again_with_its_penalties_and_bad_words(runner, right):
    """The bias orders the letters, and the penalty moves on to the next letter each time."""
    a, b, c, d, e = right.tokenizer.convert_tokens_to_ids(list("abcde"))
    fields = {"logit_bias": {a: 100, b: 80, c: 60, d: 40, e: 20}, "repetition_penalty": 1e3}
    choice = runner.choice([1, 50], banned_strings=["BC"], max_tokens=3, **fields | GREEDY)
    assert choice["token_ids"] == [a, c, b]
