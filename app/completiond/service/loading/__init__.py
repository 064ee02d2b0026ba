"""Finding a model, and starting its engine. With several processes, the supervisor does this."""
