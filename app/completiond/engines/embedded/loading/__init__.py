"""From a model's files to its weights in memory."""
