"""What transformers says that `prompt_logprobs` and processed logprobs should be."""

import torch

from tests.support.wire import assert_close


def ranked_rows(rows, right, ids, top_k):
    """The logprobs and ranks in `rows`, and the right ones."""
    assert rows[0] is None
    got = [{int(t): [e["logprob"], e["rank"]] for t, e in row.items()} for row in rows[1:]]
    expected = []
    for row, actual in zip(right.logits(ids).log_softmax(-1), ids[1:], strict=False):
        listed = [actual, *row.topk(top_k).indices.tolist()]
        # Far down the list, neighbours are so close that rounding may swap them.
        ranks = {token: int((row >= row[token]).sum()) for token in listed}
        given = got[len(expected)].get(actual, [0, 0])[1]
        if (row > row[actual] + 1e-3).sum() < given <= (row > row[actual] - 1e-3).sum():
            ranks[actual] = given
        expected.append({token: [row[token].item(), ranks[token]] for token in listed})
    return got, expected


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
