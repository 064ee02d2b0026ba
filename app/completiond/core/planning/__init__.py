"""Checking a request, and turning it into the `Plan` that an engine is given."""
