"""The interface to a source's files, whether they are in a directory, an archive or a remote store."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice
from ..hashing import hash_json


class SourceFiles(ABC):
    """The files of one source. Their names are relative to the source, with `/` as the separator."""

    entry_file: str | None = None
    """The file that the source's path names, unless that path is a directory or an archive."""

    def __init__(self, cache_directory: Path) -> None:
        self.cache_directory = cache_directory
        self._accessed_checksums: dict[str, str | None] = {}
        self.encoding: str | None = None
        """The encoding of the archive member names that are not UTF-8."""
        self.allowed_paths: list[str] = []
        """Absolute paths or URLs outside the source, under which files may be read."""
        self.denied_directories: set[str] = set()
        """The directories outside the source in which access to a file has been denied."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the sorted names of all files except system files."""

    def blob(self, name: str) -> FileSlice | None:
        """Return the file `name`, or None if it does not exist. A unique case-insensitive match is accepted too."""
        file_slice = self._find_file(name)
        self._accessed_checksums[name] = file_slice.sha256 if file_slice else None
        return file_slice

    def has_file(self, name: str) -> bool:
        try:
            return self.blob(name) is not None
        except Rejected:  # The file exists, but is forbidden or unreadable.
            return True

    def prefetch(self, names: list[str]) -> None:  # noqa: B027
        """Prepare for calls of `blob` with each of `names`."""

    def list_requested(self) -> Collection[str]:
        """Return the names that `blob` has been called with."""
        return self._accessed_checksums.keys()

    def hash_content(self) -> str:
        """Return a hash of the content or absence of each requested file, including those outside the source."""
        return hash_json(self._accessed_checksums)

    def close(self) -> None:  # noqa: B027
        """Save the cached state that speeds up the next access to this source."""

    @abstractmethod
    def _find_file(self, name: str) -> FileSlice | None: ...

    def _is_allowed(self, location: str) -> bool:
        return any(f"{location}/".startswith(f"{path.rstrip('/')}/") for path in self.allowed_paths)

    def _deny_access(self, location: str) -> Rejected:
        """Record an attempt to read a file outside the source, and return the error to raise."""
        self.denied_directories.add(posixpath.dirname(location))
        return Rejected(Reason.FORBIDDEN_ADDRESS, "the file is outside the source, and not under its `allow_paths`")
