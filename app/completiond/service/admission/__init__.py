"""Which requests are let in, and how they share memory, threads and the engine."""
