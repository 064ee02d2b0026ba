"""The commands on data: `run`, `score`, `generate` and `compare`. Files in, and answers out."""
