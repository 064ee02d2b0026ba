"""`completiond run` and `completiond score`: a file in, and a file of answers out."""
