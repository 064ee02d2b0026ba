"""`completiond check`: a client that tests a running server against itself."""
