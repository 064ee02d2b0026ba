"""N-gram speculation, where one step gives several tokens."""

import pytest

from tests.support.wire import assert_close, refusal

# The model repeats this token, so drafts of it are accepted.
PROMPT = [1, 300, 300, 300, 300]
FIELDS = {"max_tokens": 9, "temperature": 0, "return_token_ids": True}


def test_accepted_drafts_have_their_own_rows(speculating, unpadded):
    choice = speculating.choice(PROMPT, logprobs=2, **FIELDS)
    assert speculating.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert choice["token_ids"] == [300] * 9
    rows = unpadded.logits(PROMPT + [300] * 8).log_softmax(-1)[len(PROMPT) - 1 :]
    assert_close(choice["logprobs"]["token_logprobs"], rows[:, 300].tolist())
    tops = [list(top.values())[:2] for top in choice["logprobs"]["top_logprobs"]]
    assert_close(tops, rows.topk(2).values.tolist())


def test_accepted_drafts_report_the_named_ids(speculating, unpadded):
    choice = speculating.choice(PROMPT, logprobs=0, logprob_token_ids=[300, 310], **FIELDS)
    rows = unpadded.logits(PROMPT + [300] * 8).log_softmax(-1)[len(PROMPT) - 1 :]
    tops = [list(top.values()) for top in choice["logprobs"]["top_logprobs"]]
    assert_close(tops, rows[:, [300, 310]].tolist())


def test_a_stop_inside_a_step(speculating, unpadded):
    piece = unpadded.tokenizer.convert_ids_to_tokens(300).replace("▁", " ")
    reply = speculating.complete(PROMPT, stop=piece * 3, **FIELDS)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 3)


def test_rejected_drafts_leave_no_trace(speculating, unpadded):
    prompt = [1, 300, 310, 320, 330]
    choice = speculating.choice(prompt, logprobs=0, **FIELDS | {"max_tokens": 4})
    assert choice["token_ids"] == [300] * 4
    assert_close(choice["logprobs"]["token_logprobs"], unpadded.scores(prompt + [300] * 4)[-4:])


def test_vllms_own_masks_serve_where_the_shared_samplers_cannot_load(speculating, unpadded):
    fields = FIELDS | {"max_tokens": 3, "allowed_token_ids": [300, 310, 320]}
    choice = speculating.choice(PROMPT, custom_token_bans=[300], **fields)
    others = [token for token in range(unpadded.model.config.vocab_size) if token not in (310, 320)]
    assert choice["token_ids"] == unpadded.greedy(PROMPT, 3, suppress_tokens=others)


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"top_n_sigma": 1},
        {"typical_p": 0.5},
        {"repetition_penalty_range": 8, "repetition_penalty": 1.1},
        {"temperature_last": True, "temperature": 1.5, "top_p": 0.5},
        {"token_healing": True},
        {"banned_strings": ["a"]},
        {"allowed_token_ids": [300], "custom_token_bans": [300]},
        {"bad_words": [f"a{number}" for number in range(129)]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_needs_the_shared_samplers_is_refused_by_name(speculating, fields):
    error = refusal(speculating.post(prompt="the ", stream=True, **fields))
    assert error["param"] == next(iter(fields))
    assert "speculative_config" in error["message"]
