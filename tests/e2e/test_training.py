"""The logprobs that trainers read, against plain transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.support.reference import reference
from tests.support.training import assert_processed, assert_ranked
from tests.support.wire import assert_close, events, fold, refusal

pytestmark = pytest.mark.slow
PROMPT = [1, 290, 280, 310, 330]


def test_a_teacher_scores_a_shared_prompt_once(server, smol):
    shared = smol.encode("A teacher reads this much of every rollout, and only once. " * 8)
    prompts = [shared + smol.encode(end) for end in ("Tea 🍵", "No more")]
    hits = server.metric("completiond_score_cache_hit")
    reply = server.complete(prompts, max_tokens=1, prompt_logprobs=3)
    assert server.metric("completiond_score_cache_hit") - hits >= len(shared) - 1
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        rows = choice["prompt_logprobs"]
        assert [row[str(ids[1])].pop("decoded_token") for row in rows[1:2]] == [" teacher"]
        assert_ranked(rows, smol, ids, 3)
        assert choice["logprobs"] is None


def test_prompt_logprobs_list_the_bos_and_come_with_the_first_chunk(tiny_server, tiny_model):
    fields = {"prompt": "the fox", "prompt_logprobs": 0, "return_token_ids": True, "seed": 1}
    choice = tiny_server.choice(**fields)
    ids = choice["prompt_token_ids"]
    assert ids[0] == 1
    assert_ranked(choice["prompt_logprobs"], reference(tiny_model), ids, 0)
    assert_close(fold(events(tiny_server.post(**fields, stream=True))), [choice])


@pytest.mark.parametrize("fields", [{"stop": ", 7"}, {"logit_bias": {0: 100}, "min_tokens": 2}])
def test_each_sampled_id_has_a_logprob(server, smol, fields):
    fields |= {"prompt": "1, 2, 3, 4,", "temperature": 0, "logprobs": 0, "return_token_ids": True}
    fields["seed"] = 1
    choice = server.choice(**fields)
    context, ids = choice["prompt_token_ids"], choice["token_ids"]
    assert len(ids) > len(choice["logprobs"]["tokens"])
    assert_close(choice["sampled_logprobs"], smol.scores(context + ids)[len(context) - 1 :])
    assert_close(fold(events(server.post(**fields, stream=True))), [choice])


def test_named_ids_replace_the_top_k_of_their_own_request_alone(tiny_server, tiny_model):
    fields = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    right = reference(tiny_model)
    named = [300, 7, right.greedy(PROMPT, 1)[0]]

    def ask(ids):
        return tiny_server.choice(PROMPT, logprob_token_ids=ids, **fields)

    with ThreadPoolExecutor(2) as pool:
        choices = list(pool.map(ask, [named, []]))
    for choice, ids in zip(choices, [named, []], strict=True):
        rows = right.logits(PROMPT + choice["token_ids"][:-1])[len(PROMPT) - 1 :].log_softmax(-1)
        listed = [[*(ids or row.topk(2).indices.tolist()), row.argmax().item()] for row in rows]
        expected = [
            {f"token_id:{token}": row[token].item() for token in tokens}
            for row, tokens in zip(rows, listed, strict=True)
        ]
        assert_close(choice["logprobs"]["top_logprobs"], expected)


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({"temperature": 0}, []),
        ({"top_k": 1}, [transformers.TopKLogitsWarper(1)]),
        ({"top_p": 0}, [transformers.TopKLogitsWarper(1)]),
        (
            {"temperature": 0.7, "repetition_penalty": 1.5, "top_k": 9, "top_p": 0.8},
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.5),
                transformers.TemperatureLogitsWarper(0.7),
                transformers.TopKLogitsWarper(9),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
        (
            {"temperature": 3, "min_p": 0.2, "temperature_last": True},
            [transformers.MinPLogitsWarper(0.2), transformers.TemperatureLogitsWarper(3.0)],
        ),
    ],
)
def test_processed_logprobs_equal_transformers_filters(trainer, engine, tiny_model, fields, steps):
    if engine == "vllm":
        steps = [transformers.SuppressTokensLogitsProcessor([302]), *steps]
    assert_processed(trainer, reference(tiny_model), PROMPT, fields, steps)


def test_scores_stay_raw_and_reach_the_whole_vocabulary(trainer, tiny_model):
    right = reference(tiny_model)
    window = trainer.http.get("/v1/models").json()["data"][0]["max_model_len"]
    ids = [1, *range(200, 199 + window)]
    # Each is cached up to a block's border by the one before, and the last fills the window.
    for length in (32, 64, window):
        choice = trainer.choice(ids[:length], max_tokens=0, prompt_logprobs=-1, temperature=0.5)
        size = right.model.config.vocab_size
        assert len(choice["prompt_logprobs"][-1]) == size
        got = [
            row[str(t)]["logprob"]
            for row, t in zip(choice["prompt_logprobs"][1:], ids[1:length], strict=True)
        ]
        assert_close(got, right.scores(ids[:length]))
    reply = trainer.post("/v1/loglikelihood", context=ids[:64], continuations=[[9, 8]]).json()
    assert_close(reply["data"][0]["logprob"], sum(right.scores([*ids[:64], 9, 8])[-2:]))
    error = refusal(trainer.post(prompt=[ids] * 200, max_tokens=0, prompt_logprobs=-1))
    assert (error["param"], "8000000" in error["message"]) == ("prompt_logprobs", True)


def test_what_the_server_was_not_started_for_names_the_setting(tiny_server, engine):
    assert "`max_logprobs`" in refusal(tiny_server.post(prompt="a", logprobs=64))["message"]
    reply = tiny_server.post(prompt="a", logprobs=0, logprobs_mode="processed_logprobs", top_k=2)
    if engine == "vllm":
        assert "`logprobs_mode` setting" in refusal(reply)["message"]
    else:
        assert reply.status_code == 200
