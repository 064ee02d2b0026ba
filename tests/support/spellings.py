"""What healing should draw, by a slow sum over every way to spell a prompt's end."""

import heapq
from collections import Counter

import numpy as np

from tests.support.sampling import assert_drawn_from

NO_BYTE = 256
"""Stands for the next byte where a special token comes next."""


def next_bytes(right, table, special, prompt, tail):
    """The chance of each byte after the prompt, by `right`, a plain transformers model.

    Any run of tokens counts that spells the prompt's last `tail` tokens, whether the tokenizer
    would make it or not. The search ends when those left are a thousandth of what it has found.
    """
    ids = right.encode(prompt)
    pieces = [b"" if token in special else data for token, data in enumerate(table)]
    chances = np.zeros(NO_BYTE + 1)
    left = [(-1.0, ids[:-tail], b"".join(table[token] for token in ids[-tail:]))]
    while -sum(weight for weight, _, _ in left) > chances.sum() / 1000:
        weight, path, rest = heapq.heappop(left)
        shares = (-weight * right.logits(path)[-1].double().softmax(-1)).tolist()
        for token, (data, share) in enumerate(zip(pieces, shares, strict=False)):
            if data and rest.startswith(data):
                heapq.heappush(left, (-share, [*path, token], rest[len(data) :]))
            elif data.startswith(rest):
                chances[data[len(rest)] if data else NO_BYTE] += share
    return chances / chances.sum()


def assert_healed_as(chances, table, special, prompt, choices):
    """`choices` have one token each, and their ids."""
    drawn = Counter()
    for choice in choices:
        ids = [t for t in choice["prompt_token_ids"] + choice["token_ids"] if t not in special]
        _, found, new = b"".join(table[token] for token in ids).partition(prompt.encode())
        assert found
        drawn[new[0] if new else NO_BYTE] += 1
    if np.sort(chances)[-2] * len(choices) >= 8:
        assert_drawn_from(list(drawn.elements()), chances)
    else:  # There are too few cells for a chi-square test.
        chance, count = chances.max(), len(choices)
        deviation = (count * chance * (1 - chance)) ** 0.5
        assert abs(drawn[chances.argmax()] - count * chance) <= 4 * deviation + 1
