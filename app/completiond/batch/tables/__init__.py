"""Tables as files. Each format is a module with a `read` and a `write`."""
