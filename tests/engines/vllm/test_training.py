"""The logprobs that trainers read, on the GPU's runner."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.entropy import assert_entropies
from tests.support.training import assert_ranked
from tests.support.wire import assert_close

GREEDY = {"temperature": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}


def test_prompt_logprobs_have_their_ranks_cold_and_cached(runner, right, tokens):
    shared = tokens(66)
    for cached in (False, True):
        ids = shared + tokens(4)
        reply = runner.complete(ids, max_tokens=0, prompt_logprobs=3)
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == cached
        assert_ranked(reply["choices"][0]["prompt_logprobs"], right, ids, 3)


def test_named_ids_beside_a_request_for_the_top_k(runner, right, tokens):
    prompt, wanted = tokens(8), [[300, 27], []]

    def ask(ids):
        fields = {"max_tokens": 4, "ignore_eos": True, "logprobs": 3, "logprob_token_ids": ids}
        return runner.choice(prompt, **fields | GREEDY)

    with ThreadPoolExecutor(2) as pool:
        choices = list(pool.map(ask, wanted))
    for choice, ids in zip(choices, wanted, strict=True):
        rows = right.logits(prompt + choice["token_ids"][:-1])[len(prompt) - 1 :].log_softmax(-1)
        listed = [[*(ids or row.topk(3).indices.tolist()), row.argmax().item()] for row in rows]
        expected = [
            {f"token_id:{token}": row[token].item() for token in own}
            for row, own in zip(rows, listed, strict=True)
        ]
        assert_close(choice["logprobs"]["top_logprobs"], expected)


def test_the_decision_to_stop_has_a_logprob(runner, right, tokens):
    prompt, eos = tokens(8), right.tokenizer.eos_token_id
    choice = runner.choice(prompt, logprobs=0, min_tokens=1, logit_bias={eos: 100}, **GREEDY)
    assert choice["token_ids"][1:] == [eos]
    assert_close(choice["sampled_logprobs"], right.scores(prompt + choice["token_ids"])[-2:])


def test_entropies_and_corrected_words_chunked_and_cached(runner, right):
    ids = right.encode("the quick fox said hello, and the lazy dog had tea. " * 5)[:80]
    assert_entropies(runner, right, ids[:40], ids[40:])
