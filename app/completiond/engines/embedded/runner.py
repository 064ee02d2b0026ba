"""Carry out a schedule: one forward pass, and each sequence's logits to its task."""

import logging

from completiond.core.errors import CompletionError
from completiond.engines.base import not_numbers
from completiond.engines.embedded.layout import Span
from completiond.engines.embedded.model import LoadedModel
from completiond.engines.embedded.scheduler import Chunk, Scheduler
from completiond.engines.embedded.tasks import AnyTask

log = logging.getLogger(__name__)


def run(model: LoadedModel, scheduler: Scheduler[AnyTask], batch: list[Chunk[AnyTask]]) -> None:
    if len(batch) > 1 and not model.packs:
        for chunk in batch:
            run(model, scheduler, [chunk])
        return
    batch = sorted(batch, key=lambda chunk: chunk.sequence.namespace.adapter or "")
    ids: list[int] = []
    rows: list[int] = []
    counts = []
    for sequence, start, end in batch:
        ids += sequence.ids[start:end]
        counts.append(max(0, end - max(start, sequence.next_row - 1)))
        rows += range(len(ids) - counts[-1], len(ids))
    spans = [Span(s.slots, start, end, s.namespace.adapter, s.state) for s, start, end in batch]
    try:
        logits = model.forward(ids, spans, rows)
    except Exception as error:
        # Each is tried alone, to find whose fault it is. A mask cannot even hide another's NaN.
        if len(batch) == 1:
            fail(scheduler, batch[0], _failure(model, error))
            return
        logits = None
    if logits is None:  # Outside the handler, whose traceback holds the failed step's tensors.
        for chunk in batch:
            run(model, scheduler, [chunk])
        return

    for chunk, own in zip(batch, logits.split_with_sizes(counts), strict=True):
        try:
            token = chunk.sequence.task.take(chunk, own) if len(own) else None
        except Exception as error:
            fail(scheduler, chunk, _failure(model, error))
        else:
            scheduler.record(chunk, token)


def _failure(model: LoadedModel, error: Exception) -> CompletionError:
    if isinstance(error, CompletionError):
        return error
    if isinstance(error, FloatingPointError):
        return not_numbers()
    log.error("A sequence of the embedded engine failed", exc_info=error)
    model.check_device()  # A lost device, and nothing else, ends the engine's thread.
    return CompletionError("The engine failed.", status=500)


def fail(scheduler: Scheduler[AnyTask], chunk: Chunk[AnyTask], error: CompletionError) -> None:
    scheduler.finish(chunk.sequence)
    chunk.sequence.task.results.append(error)
