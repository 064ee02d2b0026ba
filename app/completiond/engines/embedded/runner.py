"""Carry out a schedule: one forward pass, and each sequence's logits to its task."""

from completiond.core.errors import CompletionError
from completiond.engines.base import not_numbers
from completiond.engines.embedded.layout import Span
from completiond.engines.embedded.model import Model
from completiond.engines.embedded.scheduler import Chunk, Scheduler
from completiond.engines.embedded.tasks import AnyTask


def run(model: Model, scheduler: Scheduler[AnyTask], batch: list[Chunk[AnyTask]]) -> None:
    ids: list[int] = []
    rows: list[int] = []
    adapters: list[str | None] = []
    counts = []
    for sequence, start, end in batch:
        ids += sequence.ids[start:end]
        adapters += [sequence.namespace.adapter] * (end - start)
        counts.append(max(0, end - max(start, sequence.next_row - 1)))
        rows += range(len(ids) - counts[-1], len(ids))
    spans = [Span(sequence.slots, start, end) for sequence, start, end in batch]
    try:
        logits = model.forward(ids, spans, rows, adapters)
    except FloatingPointError:
        # A mask cannot hide a NaN, so find whose it is, and keep it out of the prefix cache.
        if len(batch) == 1:
            fail(scheduler, batch[0], not_numbers())
        else:
            for chunk in batch:
                run(model, scheduler, [chunk])
        return

    for chunk, own in zip(batch, logits.split_with_sizes(counts), strict=True):
        try:
            scheduler.record(chunk, chunk.sequence.task.take(chunk, own) if len(own) else None)
        except CompletionError as error:
            fail(scheduler, chunk, error)


def fail(scheduler: Scheduler[AnyTask], chunk: Chunk[AnyTask], error: CompletionError) -> None:
    scheduler.finish(chunk.sequence)
    chunk.sequence.task.results.append(error)
