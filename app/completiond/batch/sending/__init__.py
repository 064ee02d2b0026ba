"""Where requests go: servers, or a model in this process."""
