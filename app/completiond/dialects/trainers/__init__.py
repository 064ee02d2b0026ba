"""The routes of `vllm serve` that trainers use."""
