"""The embedded engine's fast paths, each against the plain way."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from completiond.engines.embedded.forward.layout import Span, arrange
from completiond.engines.embedded.scheduling.tasks import _likeliest


@st.composite
def related_spans(draw):
    """Each may begin with computed slots of an earlier one."""
    spans = []
    for number in range(draw(st.integers(1, 8))):
        slots = np.arange(1000) + 1000 * number
        start = draw(st.integers(0, 500))
        if spans and draw(st.booleans()):
            parent = draw(st.sampled_from(spans))
            shared = max(min(start, parent.start) - draw(st.integers(0, 40)), 0)
            slots[:shared] = parent.slots[:shared]
        spans.append(Span(slots, start, start + draw(st.sampled_from([1, 1, 2, 5, 50, 300]))))
    return spans


@given(related_spans())
def test_each_query_sees_its_own_past_and_nothing_else(spans):
    pasts = [slots[: at + 1] for slots, start, end, *_ in spans for at in range(start, end)]
    written = np.concatenate([slots[:end] for slots, _, end, *_ in spans])
    seen = []
    for group in arrange(spans):
        for cascade in group:
            assert cascade.queries == group[0].queries
            slots, distances = cascade.slots(group[-1].keys), cascade.distances(group[-1].keys)
            assert np.isin(slots, written).all()
            for token, row in zip(cascade.tokens(), distances, strict=True):
                assert np.array_equal(slots[row >= 0], pasts[token])
                assert np.array_equal(row[row >= 0], np.arange(len(pasts[token]))[::-1])
                seen.append(token)
    assert sorted(seen) == list(range(len(pasts)))


def test_a_shared_prefix_is_read_once():
    spans = [Span(np.r_[0:600, 1000 * n : 1000 * n + n], 600, 600 + n) for n in (2, 3, 5)]
    ((cascade,),) = arrange(spans)
    assert (cascade.queries, cascade.keys) == (10, 610)


@pytest.mark.parametrize("size", [100, 128, 2560, 50257])
@pytest.mark.parametrize("top_k", [1, 5, 20])
def test_the_likeliest_tokens(size, top_k):
    logits = torch.randn(6, size, generator=torch.Generator().manual_seed(0))
    logits[0, -25:] += 10
    logits[1, :25] += 10
    logits[2, 30:] = -torch.inf
    logits[3:5] = logits[3:5].round()
    expected = np.argsort(-logits.numpy(), kind="stable")[:, :top_k]
    assert np.array_equal(_likeliest(logits, top_k), expected)
