"""Hashes of JSON values."""

import hashlib
import json

SHORT_HASH_LENGTH = 16


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_json_short(value: object) -> str:
    """Return the first 64 bits of `hash_json(value)`, which are enough to detect a change."""
    return hash_json(value)[:SHORT_HASH_LENGTH]
