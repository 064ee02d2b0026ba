"""Seeds that clients can send back. Those that we make fit a JavaScript number."""

import secrets
from hashlib import blake2b

import numpy as np

_BITS = 53


def draw_seed() -> int:
    return secrets.randbits(_BITS)


def generator(seed: int | None) -> np.random.Generator:
    """Requests may have negative seeds, which numpy refuses."""
    return np.random.default_rng(None if seed is None else seed % 2**64)


def candidate_seed(seed: int | None, candidate: int) -> int | None:
    """Hashed rather than counted up, so that neighbouring seeds share no samples."""
    return seed if seed is None or candidate == 0 else hashed_seed(seed, candidate)


def hashed_seed(seed: int, candidate: int = 0) -> int:
    digest = blake2b(f"{seed}/{candidate}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _BITS)
