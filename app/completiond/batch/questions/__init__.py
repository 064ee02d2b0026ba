"""What `score`, `generate` and `compare` each ask of a row, and what they make of the reply."""
