"""One loaded model: admits requests, runs their sequences, and hands out deltas."""
