"""From flags to a running vLLM that has answered its first requests."""
