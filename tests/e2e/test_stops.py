import pytest

DIALOGUE = "User: Hi\nBot: Hello\nUser: Hi\nBot: Hello\nUser: Hi\nBot:"
COUNT = {"prompt": "1, 2, 3, 4,", "temperature": 0}


def ending(choice):
    return choice["text"], choice["finish_reason"], choice["stop_reason"]


def test_a_stop_of_several_tokens(server):
    choice = server.choice(DIALOGUE, temperature=0, stop=["never", "User:"])
    assert ending(choice) == (" Hello\n", "stop", "User:")


@pytest.mark.parametrize("eos", [2, 3])
def test_every_eos_id_stays_live_beside_stop_strings(tiny_server, eos):
    fields = {"logit_bias": {eos: 100}, "stop": "User:", "return_token_ids": True, "max_tokens": 6}
    choice = tiny_server.choice("hello", logprobs=0, **fields)
    assert (*ending(choice), choice["token_ids"]) == ("", "stop", None, [eos])
    assert choice["logprobs"]["tokens"] == []

    late = tiny_server.choice("hello", min_tokens=3, seed=1, **fields)["token_ids"]
    assert late.index(eos) == len(late) - 1 == 3
    ignored = tiny_server.choice("hello", ignore_eos=True, **fields)
    assert (*ending(ignored), ignored["token_ids"]) == ("", "length", None, [eos] * 6)


def test_a_final_eos_is_listed_with_echo(server):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {0: 100}}
    assert server.choice("Hi there", **fields)["logprobs"]["tokens"] == [
        "Hi",
        " there",
        "<|endoftext|>",
    ]


def test_stop_token_ids(server, smol):
    (six,) = smol.encode("6")
    assert ending(server.choice(**COUNT, stop_token_ids=[six])) == (" 5, ", "stop", six)
    kept = server.choice(**COUNT, stop_token_ids=[six], include_stop_str_in_output=True)
    assert ending(kept) == (" 5, 6", "stop", six)


def test_min_tokens_outlasts_an_early_match(server):
    assert ending(server.choice(**COUNT, stop=",", min_tokens=3)) == (" 5, 6", "stop", ",")
