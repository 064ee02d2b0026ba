"""vLLM as a token-in, token-out engine. Only this package imports it."""
