"""A repair that vLLM imports into its worker when it runs the V1 model runner on a CPU.

That runner samples for prompts that are only partly prefilled, then rewinds their generators with
a call that CPU generators lack, which kills the engine. Nearly all our sequences are seeded, so
those generators are set aside for the step instead.
"""

from typing import Any

from vllm.v1.worker.cpu_model_runner import CPUModelRunner

_sample_tokens = CPUModelRunner.sample_tokens


def _sample_finished_prompts(runner: Any, *arguments: Any, **options: Any) -> Any:
    generators = runner.input_batch.generators
    unfinished = runner.discard_request_mask.np
    aside = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
    try:
        return _sample_tokens(runner, *arguments, **options)
    finally:
        generators.update(aside)


CPUModelRunner.sample_tokens = _sample_finished_prompts


class Extension:
    """The `worker_extension_cls` whose import applies the repair."""
