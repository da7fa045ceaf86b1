"""Atomic file writes, JSON files, and checksummed references to byte ranges on disk."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..schemas.errors import AgelineError
from .hashing import hash_bytes

READ_CHUNK_BYTES = 2**22


class FileSlice(NamedTuple):
    """A byte range of a file, with its checksum. It is sent to worker processes instead of the bytes."""

    path: str
    offset: int
    size: int
    sha256: str
    is_cached: bool = False
    """Whether the file belongs to the cache, and is therefore deleted on a checksum mismatch."""

    def read(self) -> bytes:
        """Return the bytes after verifying their checksum, so that no result is stored under another content's hash."""
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
        self._compare_checksum(hash_bytes(data))
        return data

    def verify_checksum(self) -> None:
        """Verify the checksum in chunks, for content that is too large for `read` and is streamed by other code."""
        checksum = hashlib.sha256()
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            for bytes_read in range(0, self.size, READ_CHUNK_BYTES):
                checksum.update(file.read(min(READ_CHUNK_BYTES, self.size - bytes_read)))
        self._compare_checksum(checksum.hexdigest())

    def _compare_checksum(self, actual_sha256: str) -> None:
        if actual_sha256 == self.sha256:
            return
        if self.is_cached:
            Path(self.path).unlink(missing_ok=True)
            raise AgelineError(f"The cache file {self.path} was damaged, and has been deleted. Run the build again.")
        raise AgelineError(f"{self.path} changed during the build. Run the build again.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically. An identical file is not rewritten, so that DVC need not hash it again."""
    if not path.is_file() or path.read_bytes() != data:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or {} if it is missing or invalid. Use it only for regenerable files."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return {}
