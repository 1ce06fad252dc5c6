"""Seeds that depend only on their labels, and not on the order of earlier work."""

import hashlib
import json


def derive_seed(*labels: int | str, bits: int = 63) -> int:
    """Return a non-negative seed of `bits` bits (at most 64), hashed from `labels`."""
    digest = hashlib.sha256(json.dumps(labels).encode()).digest()
    return int.from_bytes(digest[:8]) >> (64 - bits)
