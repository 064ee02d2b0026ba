from tests.support.reference import reference
from tests.support.tiny import CODE_LLAMA


def test_the_middle_is_what_the_model_makes_of_the_layout(tiny_server, tiny_model):
    right = reference(tiny_model)
    pre, suf, mid, _ = right.tokenizer.convert_tokens_to_ids(CODE_LLAMA)
    bos, *prefix = right.encode("def add(a, b):")
    suffix = right.tokenizer.convert_tokens_to_ids(["+", "▁b"])
    ids = [bos, pre, *prefix, suf, *suffix, mid]
    fields = {
        "temperature": 0,
        "max_tokens": 5,
        "return_token_ids": True,
        "logprobs": 0,
        "ignore_eos": True,
    }
    choice = tiny_server.choice("def add(a, b):", suffix="+ b", **fields)
    assert choice["prompt_token_ids"] == ids
    assert choice["token_ids"] == right.greedy(ids, 5)
    assert choice["text"] == tiny_server.choice(ids, **fields)["text"]
    assert choice["logprobs"]["text_offset"][0] == len("def add(a, b):")


def test_the_middle_ends_on_the_familys_end_token(tiny_server, tiny_model):
    end = reference(tiny_model).tokenizer.convert_tokens_to_ids(CODE_LLAMA[-1])
    choice = tiny_server.choice("a", suffix="", logit_bias={end: 100})
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", None)
    assert tiny_server.choice("a", logit_bias={end: 100})["finish_reason"] == "length"
