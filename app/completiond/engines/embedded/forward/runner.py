"""Carry out a schedule: one forward pass, and each sequence's logits to its task."""

import logging

from torch import Tensor

from completiond.core.errors import CompletionError
from completiond.engines.base import not_numbers
from completiond.engines.embedded.forward.layout import Span
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.scheduling.scheduler import Chunk, Scheduler, Status
from completiond.engines.embedded.scheduling.tasks import AnyTask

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
        ids += sequence.ids[start:end] + sequence.draft
        counts.append(max(0, end - max(start, sequence.next_row - 1)) + len(sequence.draft))
        rows += range(len(ids) - counts[-1], len(ids))
    spans = [
        Span(s.slots, start, end + len(s.draft), s.namespace.adapter, s.state)
        for s, start, end in batch
    ]
    try:
        logits = model.forward(ids, spans, rows)
    except Exception as error:
        # Each is tried alone, to find whose fault it is. A mask cannot even hide another's NaN.
        if len(batch) == 1 and not batch[0].sequence.draft:
            fail(scheduler, batch[0], _failure(model, error))
            return
        logits = None
    if logits is None:  # Outside the handler, whose traceback holds the failed step's tensors.
        for chunk in batch:
            chunk.sequence.draft = []  # A wrong guess must not be what fails a sequence.
            run(model, scheduler, [chunk])
        return

    for chunk, own in zip(batch, logits.split_with_sizes(counts), strict=True):
        draft = chunk.sequence.draft
        first, *guessed = own.split(1) if draft else [own]
        _hand_out(model, scheduler, chunk, first)
        # Each row is sampled as in a step of its own, for as long as the guesses were right.
        for at, (guess, row) in enumerate(zip(draft, guessed, strict=True), chunk.end):
            if chunk.sequence.status is not Status.RUNNING or chunk.sequence.ids[at] != guess:
                break
            _hand_out(model, scheduler, Chunk(chunk.sequence, at, at + 1), row)


def _hand_out(
    model: LoadedModel, scheduler: Scheduler[AnyTask], chunk: Chunk[AnyTask], logits: Tensor
) -> None:
    try:
        token = chunk.sequence.task.take(chunk, logits) if len(logits) else None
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
