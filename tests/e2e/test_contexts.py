"""Many contexts, chat and labels of one token, at /v1/loglikelihood and /generative_scoring."""

import pytest

from tests.support.reference import reference
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.wire import assert_close, refusal

CHATS = [
    [{"role": "user", "content": "tea?"}],
    [{"role": "system", "content": "a fox"}, {"role": "user", "content": "the dog"}],
]
LABELS = [300, 301, 302]


def rows(server, **fields):
    response = server.post("/v1/loglikelihood", **fields)
    assert response.status_code == 200, response.text
    assert "warnings" not in response.json()
    return response.json()["data"]


def chat_ids(right, messages, more=""):
    text = right.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return right.tokenizer(text + more, add_special_tokens=False).input_ids


def test_messages_go_through_the_chat_template(tiny_server, tiny_model):
    right, answers = reference(tiny_model), [" the quick fox", " tea"]
    listed = rows(tiny_server, contexts=CHATS, continuations=answers)
    assert [(row["context"], row["index"]) for row in listed] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for row in listed:
        messages = CHATS[row["context"]]
        scores = right.scores(chat_ids(right, messages, answers[row["index"]]))
        assert_close(row["logprob"], sum(scores[len(chat_ids(right, messages)) - 1 :]))
    assert_close(listed[2]["probability"] + listed[3]["probability"], 1.0)
    alone = rows(tiny_server, messages=CHATS[0], continuations=answers)
    assert_close([row | {"context": 0, "overlap": ""} for row in alone], listed[:2])
    (label,) = rows(tiny_server, messages=CHATS[0], continuations=[300])
    assert_close(label["logprob"], right.scores([*chat_ids(right, CHATS[0]), 300])[-1])


@pytest.mark.parametrize("which", ["tiny_server", "trainer"])
def test_labels_have_the_models_own_logprobs(engine, request, tiny_model, which):
    right, contexts = reference(tiny_model), [[1, 280, 281], [1, 290]]
    best = right.logits(contexts[0])[-1].argmax().item()
    given = [[best], *([label] for label in LABELS), [300, 301], [300]]
    listed = rows(request.getfixturevalue(which), contexts=contexts, continuations=given)
    for row in listed:
        context, ids = contexts[row["context"]], given[row["index"]]
        assert_close(row["logprob"], sum(right.scores(context + ids)[-len(ids) :]))
    assert [row["is_greedy"] for row in listed[: len(given)]] == [True, *[False] * 5]


@pytest.mark.parametrize(("most", "passes"), [(None, 1), (128, 3)])
def test_labels_share_a_pass(most, passes):
    with scripted_server(ScriptedEngine(max_logprob_token_ids=most)) as server:
        fields = {"contexts": [[5, 6], [7]], "continuations": [[token] for token in range(1, 301)]}
        shared = rows(server, **fields)
        assert (len(server.engine.generated), server.engine.scored) == (2 * passes, [])
        apart = rows(server, **fields, detail="tokens")
    assert shared == [{name: row[name] for name in shared[0]} for row in apart]


def test_each_context_has_its_own_overlap(scripted):
    listed = rows(scripted, contexts=["He was un", "", "He was "], continuations="happy")
    assert [row["overlap"] for row in listed] == [" un", "", " "]


@pytest.mark.parametrize("item_first", [False, True])
def test_generative_scoring(tiny_server, tiny_model, item_first):
    right, query, items = reference(tiny_model), "the fox", ["tea", "a lazy dog"]
    fields = {"query": query, "items": items, "label_token_ids": LABELS, "item_first": item_first}
    replies = [
        tiny_server.post("/generative_scoring", **fields, apply_softmax=softmax).json()
        for softmax in (True, False)
    ]
    tokens = 0
    for index, item in enumerate(items):
        first, second = (item, query) if item_first else (query, item)
        ids = right.encode(first) + right.encode(second)[1:]
        shares, tokens = right.logits(ids)[-1].softmax(-1)[LABELS], tokens + len(ids)
        for reply, score in zip(replies, (shares[0] / shares.sum(), shares[0]), strict=True):
            close = pytest.approx(score.item(), rel=1e-3)
            assert reply["data"][index] == {"index": index, "object": "score", "score": close}
    assert (replies[0]["object"], replies[0]["usage"]["prompt_tokens"]) == ("list", tokens)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": CHATS[0]}, "messages", "needs a chat template"),
        ({"contexts": CHATS}, "contexts", "`contexts[0]` needs a chat template"),
        ({"contexts": [[{"role": "cat"}]]}, "contexts", "`contexts[0][0].role`"),
        ({"messages": CHATS[0], "context": "a"}, "messages", "`context`"),
        ({"contexts": ["a"], "context": "a"}, "contexts", "`context`"),
        ({"contexts": []}, "contexts", "at least 1"),
        ({"contexts": ["a", [5]]}, "continuations", "as `contexts` is"),
        ({"contexts": ["a"] * 2048, "continuations": ["b"] * 65}, "continuations", "131072 rows"),
        ({"tools": [{}]}, "tools", "needs `messages`"),
        ({"prompt": "a"}, "prompt", "not available"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "not available"),
        ({"logit_bias": {"5": 1}}, "logit_bias", "not available"),
    ],
)
def test_refusals(scripted, fields, param, words):
    error = refusal(scripted.post("/v1/loglikelihood", **{"continuations": "a"} | fields))
    assert (error["param"], words in error["message"]) == (param, True), error


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"label_token_ids": [10**6]}, "label_token_ids"),
        ({"label_token_ids": []}, "label_token_ids"),
        ({"items": [[10**6]]}, "items"),
        ({"items": [[5] * 8191]}, "items"),
    ],
)
def test_refusals_of_generative_scoring(scripted, fields, param):
    body = {"query": "a", "items": ["b"], "label_token_ids": [5, 6]} | fields
    assert refusal(scripted.post("/generative_scoring", **body))["param"] == param
