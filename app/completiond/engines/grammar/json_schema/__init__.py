"""A JSON schema as a grammar, rewritten where llguidance lacks a keyword."""
