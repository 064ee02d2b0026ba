"""N-gram speculation, where one step gives several tokens."""

from tests.support.wire import assert_close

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
    assert "V1 model runner" not in speculating.log()


def test_a_stop_inside_a_step(speculating, unpadded):
    piece = unpadded.tokenizer.convert_ids_to_tokens(300).replace("▁", " ")
    reply = speculating.complete(PROMPT, stop=piece * 3, **FIELDS)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 3)


def test_rejected_drafts_leave_no_trace(speculating, unpadded):
    prompt = [1, 300, 310, 320, 330]
    choice = speculating.choice(prompt, logprobs=0, **FIELDS | {"max_tokens": 4})
    assert choice["token_ids"] == [300] * 4
    assert_close(choice["logprobs"]["token_logprobs"], unpadded.scores(prompt + [300] * 4)[-4:])
