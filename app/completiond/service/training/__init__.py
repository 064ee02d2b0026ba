"""What a trainer may do to a running server."""
