"""Our quicker ways of observing, against the library's own."""

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from completiond.engines.histogram import Histogram

BOUNDS = (0.5, 1, 4)


def samples(histogram):
    (family,) = histogram.collect()
    return [each for each in family.samples if not each.name.endswith("_created")]


@given(st.lists(st.integers(0, 24).map(lambda quarters: quarters / 4)))
def test_a_group_counts_as_its_members_do(amounts):
    plain, singly, grouped = (
        kind("seconds", "", buckets=BOUNDS, registry=None)
        for kind in (prometheus_client.Histogram, Histogram, Histogram)
    )
    for amount in amounts:
        plain.observe(amount)
        singly.observe(amount)
    grouped.drain(amounts)
    assert samples(grouped) == samples(singly) == samples(plain)
    assert amounts == []
