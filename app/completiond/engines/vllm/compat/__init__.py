"""All that reaches past vLLM's public interface.

`server` has the repairs in our own process, and `worker` those in vLLM's workers. Each is a
`Repair`, so a release that moves what it touches stops the start with its name. One that changes
what it means is caught by `engines/vllm/startup/probes.py`.
"""
