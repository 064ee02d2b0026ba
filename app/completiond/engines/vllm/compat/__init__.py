"""All that depends on vLLM's version, or reaches past its public interface.

`versions` says how releases differ, `server` has the repairs in our own process, and `worker`
those in vLLM's workers. Each repair is a `Repair`, so a release that moves what it touches stops
the start with its name.
"""
