"""Requests, plans and choices. Nothing here does I/O or knows an engine."""
