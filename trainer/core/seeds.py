"""Every random stream is a function of the run's seed and a position, never of rank or attempt."""

import hashlib


def derive(seed: int, *position: object) -> int:
    """A 63-bit seed. Hashing keeps neighbouring positions' streams apart."""
    digest = hashlib.blake2b(repr((seed, *position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
