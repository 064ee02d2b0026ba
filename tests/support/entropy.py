"""Ranks, entropies and corrected words, from plain transformers."""

import torch

from tests.support.wire import assert_close


def _ends(right):
    eos = right.model.generation_config.eos_token_id
    return {right.tokenizer.eos_token_id, *torch.tensor(eos).view(-1).tolist()}


def word_starts(right):
    tokenizer = right.tokenizer
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    spaced = [at for at, piece in enumerate(pieces) if piece.startswith(("Ġ", "▁", "<0x20>"))]
    special = set(tokenizer.added_tokens_decoder)
    size = right.model.config.vocab_size
    return [token for token in set(spaced) - special | _ends(right) if token < size]


def assert_entropies(server, right, context, ids, model=None):
    """For ids that fit the window."""
    fields = {"context": context, "continuations": ids, "model": model, "entropy": True}
    by_token, by_word = (
        server.post("/v1/loglikelihood", **fields, **more).json()["data"][0]
        for more in ({"detail": "tokens"}, {"detail": "words", "correct_words": True})
    )
    rows = right.logits(context + ids).log_softmax(-1)[len(context) - 1 :]
    entropies = torch.distributions.Categorical(logits=rows).entropy().tolist()
    assert_close([token["entropy"] for token in by_token["tokens"]], entropies[:-1])
    for token, row in zip(by_token["tokens"], rows, strict=False):
        value = row[token["id"]]
        assert (row > value + 1e-3).sum() < token["rank"] <= (row >= value - 1e-3).sum()
    starts, offsets = word_starts(right), [token["offset"] for token in by_token["tokens"]]
    boundaries = rows[:, starts].logsumexp(1).tolist()
    firsts = [offsets.index(word["offset"]) for word in by_word["words"]]
    borders = [boundaries[first] if ids[first] in starts else 0 for first in firsts]
    if context == [right.tokenizer.bos_token_id] and ids[0] not in starts:
        spaced = list(set(starts) - _ends(right))
        borders[0] = torch.log1p(-rows[0, spaced].exp().sum()).item()
    afters = [*borders[1:], boundaries[-1]]
    for word, first, before, after in zip(by_word["words"], firsts, borders, afters, strict=True):
        assert_close(word["corrected_logprob"], word["logprob"] + after - before)
        assert_close(word["entropy"], entropies[first])
    assert_close(by_word["logprob"], by_token["logprob"])
