"""Derives random seeds from the run's seed and a position, so that they never depend on the rank or the attempt."""

import hashlib


def derive(seed: int, *position: object) -> int:
    """Return a 63-bit seed for `position`. It is a hash, so neighbouring positions get unrelated random streams."""
    digest = hashlib.blake2b(repr((seed, *position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
