"""A job's results in OpenAI's shapes."""
