"""vLLM as a token-in, token-out engine. Only this package imports it."""

WORKER_EXTENSION = f"{__name__}.compat.worker.Extension"
