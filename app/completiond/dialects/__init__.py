"""Wire formats. Each translates into the one request, and renders deltas in its own shape."""
