"""The shared samplers, in the order in which they act."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from completiond.engines.sampling import filters, masks, penalties
from completiond.engines.sampling.batch import Batch, History, Row, Upload

_MOST_LOGITS = 2**23
_MOST_HISTORY = 2**20
"""These bound what a sampler takes at once, since vLLM reserves no memory for its work."""


class _Stage(NamedTuple):
    apply: Callable[[Batch], None]
    acts_on: Callable[[Row], object]
    reach: Callable[[Row], int] = lambda row: 0
    """How many of a row's last tokens it reads."""


def _temperature(batch: Batch) -> None:
    batch.logits.div_(batch.column(each.temperature for each in batch.params))


_STAGES = [
    _Stage(masks.mask, masks.has_masks, masks.mask_reach),
    _Stage(
        penalties.repetition,
        lambda row: row.params.repetition_penalty != 1,
        lambda row: row.within(row.params.repetition_range),
    ),
    _Stage(
        penalties.presence_and_frequency,
        lambda row: row.generated and (row.params.presence_penalty or row.params.frequency_penalty),
        lambda row: row.generated,
    ),
    _Stage(
        penalties.dry,
        lambda row: row.params.dry_multiplier and not row.params.dry_breaker_texts,
        lambda row: row.within(row.params.dry_range),
    ),
    _Stage(
        penalties.dry,
        lambda row: row.params.dry_multiplier and row.params.dry_breaker_texts,
        lambda row: row.within(row.params.dry_range),
    ),
    _Stage(filters.top_n_sigma, lambda row: row.params.top_n_sigma),
    _Stage(filters.min_p, lambda row: row.params.min_p),
    _Stage(filters.top_k, lambda row: row.params.top_k),
    _Stage(filters.top_p, lambda row: row.params.top_p < 1),
    _Stage(filters.typical, lambda row: row.params.typical_p < 1),
    _Stage(filters.xtc, filters.xtc_acts),
    _Stage(_temperature, lambda row: row.params.temperature != 1),
]


@torch.inference_mode()
def process(logits: Tensor, rows: Sequence[Row], history: History, upload: Upload) -> None:
    """Change these rows of the logits in place. Each sampler takes all of its rows together."""
    for apply, acts_on, reach in _STAGES:
        wanted = [(reach(row), row) for row in rows if acts_on(row)]
        for reaches, group in _groups(wanted, logits.shape[1]):
            if len(group) == 1:
                apply(Batch(logits[group[0].place][None], group, reaches, history, upload))
            else:
                places = upload(np.array([row.place for row in group], np.int64))
                part = logits.index_select(0, places)
                apply(Batch(part, group, reaches, history, upload))
                logits.index_copy_(0, places, part)


def _groups(
    wanted: list[tuple[int, Row]], vocabulary: int
) -> Iterator[tuple[list[int], list[Row]]]:
    """Rows of like reach go together, since a group is padded to its longest."""
    wanted.sort(key=lambda pair: -pair[0])
    while wanted:
        size = max(min(_MOST_LOGITS // vocabulary, _MOST_HISTORY // max(wanted[0][0], 1)), 1)
        group, wanted = wanted[:size], wanted[size:]
        yield [reach for reach, _ in group], [row for _, row in group]
