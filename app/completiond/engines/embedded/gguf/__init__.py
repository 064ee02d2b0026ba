"""GGUF files: what their headers describe, and their weights."""
