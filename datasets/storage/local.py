"""Gives access to a source in a local directory, and caches checksums so that an unchanged file is not read again."""

import os
import stat
import time
from collections import defaultdict
from pathlib import Path

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice, read_json, write_json
from ..file_types import is_system_file, normalize_file_name
from ..hashing import hash_file, hash_json
from .base import SourceFiles

# A newer file's checksum is not cached: a second write within the timestamp resolution would go undetected.
MIN_CACHED_FILE_AGE_NS = 2_000_000_000


class ChecksumCache:
    """The checksums of the files of `source_path`. `save` keeps only those requested from this instance."""

    def __init__(self, cache_directory: Path, source_path: Path) -> None:
        self._cache_path = cache_directory / "checksums" / f"{hash_json(str(source_path))[:16]}.json"
        self._stored_entries = read_json(self._cache_path)
        self._current_entries: dict[str, list[str]] = {}

    def get_checksum(self, path: str, file_stat: os.stat_result) -> str:
        # ctime reveals an edit that keeps the size and restores mtime.
        signature = f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns} {file_stat.st_ino}"
        stored_entry = self._stored_entries.get(path)
        checksum = stored_entry[1] if stored_entry and stored_entry[0] == signature else hash_file(path)
        if time.time_ns() - file_stat.st_ctime_ns > MIN_CACHED_FILE_AGE_NS:
            self._current_entries[path] = [signature, checksum]
        return checksum

    def save(self) -> None:
        if self._current_entries != self._stored_entries:
            write_json(self._cache_path, self._current_entries, indent=None)


class DirectoryFiles(SourceFiles):
    """The files under `path`. If `path` is a file, only it is listed, and names are relative to its directory."""

    def __init__(self, path: Path, cache_directory: Path) -> None:
        super().__init__(cache_directory)
        is_directory = path.is_dir()
        self._root = path if is_directory else path.parent
        self.entry_file = None if is_directory else path.name
        self._checksums = ChecksumCache(cache_directory, path)
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def names(self) -> list[str]:
        return [self.entry_file] if self.entry_file else sorted(self._walk_directory(self._root, "", frozenset()))

    def close(self) -> None:
        self._checksums.save()

    def _walk_directory(self, directory: Path, prefix: str, ancestors: frozenset[Path]) -> list[str]:
        """Return the file names under `directory`, following every symbolic link that does not point to `ancestors`."""
        resolved_directory = directory.resolve()
        if resolved_directory in ancestors:
            return []
        names = []
        for entry in os.scandir(directory):
            if entry.is_dir():
                if not is_system_file(f"{entry.name}/"):
                    names += self._walk_directory(
                        directory / entry.name, f"{prefix}{entry.name}/", ancestors | {resolved_directory}
                    )
            elif not is_system_file(entry.name):
                names.append(prefix + entry.name)
        return names

    def _find_file(self, name: str) -> FileSlice | None:
        if "\0" in name:
            return None
        # Paths are plain strings here, because pathlib would double the duration of a scan.
        path = os.path.join(self._root, name)  # noqa: PTH118
        if not os.path.exists(path):  # noqa: PTH110
            path = self._find_case_insensitive_path(name)
            if not path:
                return None
        if name.startswith("/") or ".." in name:
            self._check_access(path)
        try:
            file_stat = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(file_stat.st_mode):
                return None
            return FileSlice(path, 0, file_stat.st_size, self._checksums.get_checksum(path, file_stat))
        except OSError as error:
            raise Rejected(Reason.UNREADABLE, error.strerror or "the file cannot be opened") from error

    def _check_access(self, path: str) -> None:
        """Raise `Rejected` if `path` is outside the source and `allowed_paths`.

        A symbolic link inside the source may point anywhere.
        """
        parent = Path(path).parent
        resolved_parent = parent.resolve()
        is_inside = resolved_parent.is_relative_to(self._root.resolve())
        if parent.is_relative_to(self._root) and ".." not in parent.relative_to(self._root).parts:
            is_inside = True
        location = str(resolved_parent / Path(path).name)
        if not (is_inside or self._is_allowed(location)):
            raise self._deny_access(location)

    def _find_case_insensitive_path(self, name: str) -> str | None:
        path = self._root
        for component in Path(name).parts:
            if os.path.exists(path / component):  # noqa: PTH110
                matches = [component]
            else:
                matches = self._list_directory(path)[normalize_file_name(component)]
            if len(matches) != 1:
                return None
            path /= matches[0]
        return str(path)

    def _list_directory(self, directory: Path) -> dict[str, list[str]]:
        """Return the names in `directory`, grouped by normalized name."""
        if directory not in self._listings:
            self._listings[directory] = defaultdict(list)
            if os.path.isdir(directory):  # noqa: PTH112
                for path in directory.iterdir():
                    self._listings[directory][normalize_file_name(path.name)].append(path.name)
        return self._listings[directory]


def get_cached_checksum(path: Path, cache_directory: Path) -> str:
    """Return the SHA-256 of the file at `path`, without reading it if it is unchanged since the last call."""
    checksums = ChecksumCache(cache_directory, path)
    checksum = checksums.get_checksum(str(path), path.stat())
    checksums.save()
    return checksum
