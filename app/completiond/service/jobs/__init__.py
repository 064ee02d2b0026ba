"""An admitted request in the engine. There is a kind of job for each kind of reply."""
