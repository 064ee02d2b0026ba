"""What transformers says that `prompt_logprobs` and processed logprobs should be."""

import torch

from tests.support.wire import assert_close


def assert_ranked(rows, right, ids, top_k):
    """Tokens that tie, or that rounding may swap, can have each other's ranks."""
    assert (rows[0], len(rows)) == (None, len(ids))
    logprobs = right.logits(ids).log_softmax(-1)
    for listed, row, actual in zip(rows[1:], logprobs, ids[1:], strict=False):
        for token, entry in listed.items():
            value = row[int(token)]
            assert_close(entry["logprob"], value.item())
            assert (row > value + 1e-3).sum() < entry["rank"] <= (row > value - 1e-3).sum()
        best = sorted((entry["logprob"] for entry in listed.values()), reverse=True)
        assert_close(best[:top_k], row.topk(top_k).values.tolist())
        assert str(actual) in listed
        assert len(listed) == top_k + (listed[str(actual)]["rank"] > top_k)


def assert_processed(server, right, prompt, fields, steps, count=3):
    options = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    choice = server.choice(prompt, max_tokens=count, logprobs=12, seed=1, **fields, **options)
    ids = list(prompt)
    for token, logprob, top in zip(
        choice["token_ids"],
        choice["sampled_logprobs"],
        choice["logprobs"]["top_logprobs"],
        strict=True,
    ):
        logits = right.logits(ids)[-1:].clone()
        for step in steps:
            logits = step(torch.tensor([ids]), logits)
        row = logits[0].log_softmax(-1).clamp(min=-9999)
        assert_close(logprob, row[token].item())
        assert_close(top, {label: row[int(label.partition(":")[2])].item() for label in top})
        assert_close(list(top.values())[:12], row.topk(12).values.tolist())
        ids.append(token)
