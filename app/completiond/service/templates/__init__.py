"""Chat templates that clients send, which run in a process of their own."""
