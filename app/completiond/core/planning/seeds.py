"""Seeds that clients can send back. Those that we make fit a JavaScript number."""

import secrets
from hashlib import blake2b

_BITS = 53


def draw_seed() -> int:
    return secrets.randbits(_BITS)


def candidate_seed(seed: int | None, candidate: int) -> int | None:
    """Hashed rather than counted up, so that neighbouring seeds share no samples."""
    return seed if seed is None or candidate == 0 else hashed_seed(seed, candidate)


def hashed_seed(seed: int, candidate: int = 0) -> int:
    digest = blake2b(f"{seed}/{candidate}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _BITS)
