"""The HTTP server around the dialects: access, health, logs, metrics and the process itself."""
