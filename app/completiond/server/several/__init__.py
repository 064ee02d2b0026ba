"""One server as several request processes, each of which talks to the engine itself.

The `supervisor` accepts connections and hands each to a `request_process`, over a channel that
carries the messages below. Numbers are shared through `engines/peers.py`, and `polls` finds
RunPod's jobs.
"""

CONNECTION, STOP, ENGINE_DIED = b"connection", b"stop", b"engine died"
"""To a request process. The first comes with a socket, and a second `STOP` skips the draining."""
READY, FAILED, DONE = b"ready", b"failed", b"done"
"""From a request process. The first two are followed by a space and some text."""
MESSAGE_BYTES = 8192
CLOSED = "closed connections"
"""Names the tally of connections that have ended, from which the supervisor works out loads."""
