"""Stable hashes of values and files."""

import hashlib
import json
from pathlib import Path
from typing import Any


def hash_json(*values: Any) -> str:
    """Return the SHA-256 hex digest of `values` as JSON, which is the same on every machine and in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_sample_key(key: str, checksum: str) -> str:
    """Return the short hash that identifies a sample in files tracked by Git, without revealing `key`."""
    return hash_json(key, checksum)[:12]


def hash_to_fraction(*values: Any) -> float:
    """Return a uniformly distributed number in [0, 1) that depends only on `values`."""
    return int(hash_json(*values)[:13], 16) / 16**13


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
