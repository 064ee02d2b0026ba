"""The engine protocol on the event loop, and all tensor work on one thread behind it."""

import asyncio
import atexit
import gc
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from pydantic import ValidationError

from completiond.core.errors import CompletionError, StartupError, hint, shown
from completiond.core.planning.plan import CacheNamespace, Opening, Sampling
from completiond.core.request.constraint import Constraint
from completiond.core.request.fields import explain
from completiond.core.request.options import EngineLimits
from completiond.core.tokens.tokenizer import Tokenizer
from completiond.engines.base import (
    Adapter,
    EngineInfo,
    GenerateRequest,
    Load,
    NamedScores,
    ScoreRequest,
    Scores,
    Step,
    engine_died,
)
from completiond.engines.embedded.control import EmbeddedControl
from completiond.engines.embedded.forward.runner import fail, run
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.loading.options import Options, load_config
from completiond.engines.embedded.loading.weights import return_freed_memory
from completiond.engines.embedded.sampler import Sampler
from completiond.engines.embedded.scheduling.drafts import Drafter
from completiond.engines.embedded.scheduling.inbox import Inbox
from completiond.engines.embedded.scheduling.scheduler import Chunk, Scheduler, Sequence
from completiond.engines.embedded.scheduling.tasks import (
    AnyTask,
    Generation,
    NamedScoring,
    Scoring,
    Task,
)
from completiond.engines.grammar.grammars import Grammars
from completiond.engines.progress import Progress

R = TypeVar("R")


class EmbeddedEngine:
    """Use it from one event loop."""

    _model: LoadedModel
    _gguf: GgufFile | None
    _scheduler: Scheduler[AnyTask]

    def __init__(
        self,
        arguments: Mapping[str, Any],
        tokenizer: Callable[[], Tokenizer],
        gguf: tuple[GgufFile, Path] | None = None,
    ) -> None:
        """`tokenizer` is called while the weights load. `gguf` is the file that has them, if one
        does, and the folder with its config.
        """
        self._options = _parse(arguments)
        # Both loads need the config's modules, which two threads must not import at once.
        self._gguf, folder = gguf or (None, None)
        config = load_config(self._options, folder)
        self._config = deepcopy(config)  # Loading changes the one that it is given.
        self._adapters: dict[str, Adapter] = {}
        self._inbox = Inbox[AnyTask]()
        self._sequences: set[Sequence[AnyTask]] = set()
        self._jobs: set[Future[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopped = False
        self._progress = Progress()
        # The model loads on the engine's thread too: a second OpenMP team would slow the first.
        loaded: Future[EngineInfo] = Future()
        self._thread = threading.Thread(target=self._work, args=[config, loaded], daemon=True)
        try:
            self._thread.start()
            loaded_tokenizer, self.info = tokenizer(), loaded.result()
            self._grammars = Grammars(loaded_tokenizer, self.info.limits.vocab_size)
        except BaseException as error:
            self._inbox.close()
            # A load cannot be interrupted, and the interpreter would trip over it on exit.
            if isinstance(error, KeyboardInterrupt):
                atexit.register(self._thread.join)
            else:
                self._thread.join()
            raise

    @property
    def dead(self) -> bool:
        return self._stopped

    @property
    def stalled_for(self) -> float:
        return self._progress.stalled_for

    async def start(self) -> None:
        pass

    async def check(self, sampling: Sampling, opening: Opening) -> None:
        await self._grammars.matcher(sampling.constraint)

    async def first_tokens(self, constraint: Constraint) -> NDArray[np.bool_]:
        return await self._grammars.first_tokens(constraint)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step]:
        ids, namespace, sampling, max_tokens, *_ = request
        matcher = await self._grammars.matcher(sampling.constraint)
        task = Generation(sampling, Sampler(request, matcher))
        # Elsewhere than on the kernels, a draft beside a token would change that token's logits.
        limit = self._options.draft_tokens if self.info.deterministic else 0
        drafter = Drafter(limit) if limit else None
        sequence = Sequence[AnyTask](
            list(ids), len(ids) + max_tokens - 1, len(ids), namespace, task, drafter
        )
        async with aclosing(self._results(sequence, task)) as results:
            for _ in range(max_tokens):
                step = await anext(results)
                yield step
                if step.tokens[-1].id in sampling.stop_ids:
                    return

    async def score(self, request: ScoreRequest) -> Scores:
        ids, namespace, start, end, top_k, word_starts = request
        task = Scoring(top_k, ids[end] if end < len(ids) else None, word_starts)
        sequence = Sequence[AnyTask](ids[:end], end, start, namespace, task)
        async with aclosing(self._results(sequence, task)) as results:
            return await anext(results)

    async def score_named(
        self, ids: list[int], namespace: CacheNamespace, start: int, named: NDArray[np.int64]
    ) -> NamedScores:
        task = NamedScoring(named)
        sequence = Sequence[AnyTask](ids[:-1], len(ids) - 1, start + 1, namespace, task)
        async with aclosing(self._results(sequence, task)) as results:
            return await anext(results)

    async def add_adapter(self, adapter: Adapter) -> None:
        def add() -> None:
            self._model.decoder.add_adapter(adapter)
            self._adapters[adapter.digest] = adapter

        await self._between_steps(add)

    async def remove_adapter(self, digest: str) -> None:
        def remove() -> None:
            self._model.decoder.remove_adapter(self._adapters.pop(digest).digest)

        await self._between_steps(remove)

    def close(self) -> None:
        self._grammars.close()
        self._inbox.close()
        self._thread.join(timeout=5)

    def _replace_model(self, folder: Path) -> None:
        """On the engine's thread. The old model serves on unless the new one passes every check."""
        # The class is given, so that no code is ever taken from the trainer's folder.
        update = {"model": str(folder), "revision": None, "trust_remote_code": False}
        options = self._options.model_copy(update=update)
        new = LoadedModel(options, deepcopy(self._config), self._model.kind)
        if (new.arithmetic, new.slots) != (self._model.arithmetic, self._model.slots):
            raise ValueError("the kernels do not compute these weights as they do the old ones.")
        for adapter in self._adapters.values():
            new.decoder.add_adapter(adapter)
        self._model = new
        self._scheduler.empty_cache()
        gc.collect()  # A model's modules refer to each other.
        return_freed_memory()

    async def _between_steps(self, work: Callable[[], None]) -> None:
        """Run it on the engine's thread. It runs even if the caller stops waiting."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def job() -> None:
            try:
                work()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._jobs.add(done)
        try:
            if self._stopped:
                raise engine_died()
            self._inbox.put(job)
            await asyncio.wrap_future(done)
        finally:
            self._jobs.remove(done)

    async def _results(self, sequence: Sequence[AnyTask], task: Task[R]) -> AsyncGenerator[R]:
        self._loop = asyncio.get_running_loop()
        self._sequences.add(sequence)
        self._inbox.put(sequence)
        try:
            with self._progress:
                while task.results or not self._stopped:
                    if not task.results:
                        task.ready.clear()
                        await task.ready.wait()
                    elif isinstance(result := task.results.popleft(), CompletionError):
                        raise result
                    else:
                        yield result
                raise engine_died()
        finally:
            sequence.aborted = True
            self._sequences.remove(sequence)

    def _notify(self, sequences: Iterable[Sequence[AnyTask]]) -> None:
        """Wake their readers, from the engine's thread. The event loop does the iterating."""

        def wake() -> None:
            self._progress.beat()
            for sequence in sequences:
                sequence.task.ready.set()

        if self._loop:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(wake)

    @torch.inference_mode()
    def _work(self, config: transformers.PreTrainedConfig, loaded: Future[EngineInfo]) -> None:
        options = self._options
        try:
            model = self._model = LoadedModel(options, config, gguf=self._gguf)
        except BaseException as error:
            loaded.set_exception(error)
            return
        scheduler = self._scheduler = Scheduler[AnyTask](
            model.slots,
            options.max_num_seqs,
            options.max_num_batched_tokens,
            shares_prefixes=model.packs,
        )
        self.control = EmbeddedControl(
            scheduler, self._progress, self._between_steps, self._replace_model
        )
        loaded.set_result(
            EngineInfo(
                EngineLimits(
                    "embedded",
                    model.window,
                    model.vocab_size,
                    model.vocab_size,
                    short_window=model.short_window,
                ),
                Load(options.max_num_seqs, 16 * options.max_num_batched_tokens),
                f"embedded {torch.__version__} {transformers.__version__} {model.dtype} "
                f"{model.device.type} {model.arithmetic}",
                device=model.device.type,
                dtype=str(model.dtype).removeprefix("torch."),
                deterministic=model.deterministic,
            )
        )
        del model  # A trainer may replace it.
        batch: list[Chunk[AnyTask]] = []
        try:
            while self._inbox.hand_over(scheduler, len(batch)):
                if batch := scheduler.schedule():
                    _step(self._model, scheduler, batch)
                    self._notify([chunk.sequence for chunk in batch])
        finally:
            self._stopped = True
            del self._model
            self._notify(self._sequences)
            for job in self._jobs.copy():
                if not job.done():
                    job.set_exception(engine_died())


def _step(model: LoadedModel, scheduler: Scheduler[AnyTask], batch: list[Chunk[AnyTask]]) -> None:
    loaded = {None, *model.decoder.adapters}
    for chunk in [chunk for chunk in batch if chunk.sequence.namespace.adapter not in loaded]:
        fail(scheduler, chunk, CompletionError("The adapter is not loaded.", status=500))
        batch = [other for other in batch if other is not chunk]
    if batch:
        run(model, scheduler, batch)


def _parse(arguments: Mapping[str, Any]) -> Options:
    for name in arguments:
        if name not in Options.model_fields:
            raise StartupError(
                f"The embedded engine has no argument {shown(name)}."
                + hint(name, Options.model_fields)
            )
    try:
        return Options.model_validate(arguments)
    except ValidationError as error:
        raise StartupError(f"The engine argument {explain(error)}") from None
