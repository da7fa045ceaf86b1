"""Stores the photo or failure of each URL in a URL list, and migrates the downloads of Ageline 0.4.

Entries are keyed by URL and expected checksum, never by row index, so the rows of a list may be reordered.
"""

import errno
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, Self

from ...schemas.reasons import Reason, Rejected
from ...schemas.workspace import Workspace
from ..file_io import FileSlice, write_atomically
from ..hashing import hash_bytes

COMMIT_INTERVAL_S = 2
RETRY_WINDOW_S = 7 * 86400
DOWNLOAD_INDEX_FILE = "index.sqlite"
# The column `job` holds a download key, and the table `holds` each host's backoff.
_DOWNLOAD_INDEX_SCHEMA = """
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS photos (job TEXT PRIMARY KEY, size, sha256) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS failures (job TEXT PRIMARY KEY, reason, detail, limits, first_s, last_s) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS holds (host TEXT PRIMARY KEY, until_s);
"""
# Maps each subdirectory of the cache in Ageline 0.4 to its subdirectory of the downloads directory.
CACHE_TO_DOWNLOADS = {"downloads": "photos", "videos": "videos", "references": "references"}


class DownloadFailure(NamedTuple):
    """The latest error of a download, with the Unix times of its first and last failure."""

    rejected: Rejected
    first_s: float
    last_s: float

    @property
    def is_retryable(self) -> bool:
        """Always true for a rate limit. Other transient failures become permanent after RETRY_WINDOW_S."""
        return self.rejected.reason == Reason.RATE_LIMITED or (
            self.rejected.retryable and self.last_s - self.first_s < RETRY_WINDOW_S
        )


class DownloadStore:
    """A directory of photos with a SQLite index.

    A photo counts as downloaded only once the index has its row, so a killed process leaves no partial photo in use.
    """

    def __init__(self, directory: Path, limits_hash: str = "") -> None:
        """`limits_hash` identifies the settings that can cause a failure. Failures under other settings are ignored."""
        self._directory = directory
        self._limits_hash = limits_hash
        self._last_commit_s = time.monotonic()
        directory.mkdir(parents=True, exist_ok=True)
        self._index_path = directory / DOWNLOAD_INDEX_FILE
        try:
            self._open_index()
        except sqlite3.DatabaseError:
            self._index_path.unlink()
            self._open_index()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.commit()
        self._connection.close()

    def merge_index(self, index_path: Path) -> None:
        """Add the photos that the index at `index_path` lists. A damaged index is ignored."""
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(index_path)) as other_connection:
            self._connection.executemany(
                "INSERT OR IGNORE INTO photos VALUES (?, ?, ?)", other_connection.execute("SELECT * FROM photos")
            )

    def get_photo(self, download_key: str) -> FileSlice | None:
        """Return the stored photo, or None if it is not indexed or its file is missing or has another size."""
        row = self._connection.execute("SELECT size, sha256 FROM photos WHERE job = ?", (download_key,)).fetchone()
        if not row:
            return None
        size, sha256 = row
        path = self._get_photo_path(download_key)
        if path.is_file() and path.stat().st_size == size:
            return FileSlice(str(path), 0, size, sha256, is_cached=True)
        return None

    def get_failure(self, download_key: str) -> DownloadFailure | None:
        query = "SELECT reason, detail, first_s, last_s FROM failures WHERE job = ? AND limits = ?"
        row = self._connection.execute(query, (download_key, self._limits_hash)).fetchone()
        if not row:
            return None
        reason, detail, first_s, last_s = row
        return DownloadFailure(Rejected(Reason(reason), detail), first_s, last_s)

    def save_photo(self, download_key: str, data: bytes) -> FileSlice:
        path = self._get_photo_path(download_key)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        photo = FileSlice(str(path), 0, len(data), hash_bytes(data), is_cached=True)
        self._execute_write("INSERT OR REPLACE INTO photos VALUES (?, ?, ?)", download_key, photo.size, photo.sha256)
        return photo

    def save_failure(self, download_key: str, rejected: Rejected) -> DownloadFailure:
        now_s = time.time()
        previous_failure = self.get_failure(download_key)
        first_s = previous_failure.first_s if previous_failure else now_s
        row = (download_key, str(rejected.reason), rejected.detail, self._limits_hash, first_s, now_s)
        self._execute_write("INSERT OR REPLACE INTO failures VALUES (?, ?, ?, ?, ?, ?)", *row)
        return DownloadFailure(rejected.copy(), first_s, now_s)

    def load_backoffs(self) -> dict[str, float]:
        """Return the Unix time at which each active backoff ends, by host."""
        return dict(self._connection.execute("SELECT host, until_s FROM holds WHERE until_s > ?", (time.time(),)))

    def save_backoff(self, host: str, until_s: float) -> None:
        self._execute_write("INSERT OR REPLACE INTO holds VALUES (?, ?)", host, until_s)

    def clear_failures(self) -> None:
        self._execute_write("DELETE FROM failures")

    def delete_photos(self, should_delete: Callable[[str, str], bool]) -> None:
        """Delete each photo for which `should_delete(download_key, sha256)` is true.

        This covers files without a row in the index, which a killed download leaves behind.
        """
        checksums = dict(self._connection.execute("SELECT job, sha256 FROM photos"))
        for path in self._directory.glob("??/*"):
            if should_delete(path.name, checksums.get(path.name) or hash_bytes(path.read_bytes())):
                path.unlink()
                self._execute_write("DELETE FROM photos WHERE job = ?", path.name)

    def _open_index(self) -> None:
        self._connection = sqlite3.connect(self._index_path)
        self._connection.executescript(_DOWNLOAD_INDEX_SCHEMA)

    def _get_photo_path(self, download_key: str) -> Path:
        return self._directory / download_key[:2] / download_key

    def _execute_write(self, statement: str, *values: object) -> None:
        self._connection.execute(statement, values)
        if time.monotonic() - self._last_commit_s > COMMIT_INTERVAL_S:
            self._connection.commit()
            self._last_commit_s = time.monotonic()


def compute_download_key(url: str | None, checksum: str | None) -> str:
    return hash_bytes(f"{url} {checksum}".encode(errors="replace"))[:32]


def migrate_downloads(workspace: Workspace) -> None:
    """Move downloads from the cache, where Ageline 0.4 stores them, to the downloads directory.

    Files are moved one at a time, so the next command resumes an interrupted migration.
    """
    for old_name, new_name in CACHE_TO_DOWNLOADS.items():
        old_directory = workspace.cache_directory / old_name
        for old_path in sorted(path for path in old_directory.rglob("*") if path.is_file()):
            new_path = workspace.downloads_directory / new_name / old_path.relative_to(old_directory)
            if not new_path.exists():
                _move_file(old_path, new_path)
            elif old_path.name == DOWNLOAD_INDEX_FILE:
                # A branch that uses Ageline 0.4 has downloaded more photos since the last migration.
                with DownloadStore(new_path.parent) as store:
                    store.merge_index(old_path)
            old_path.unlink(missing_ok=True)
        shutil.rmtree(old_directory, ignore_errors=True)


def _move_file(source_path: Path, target_path: Path) -> None:
    """Rename `source_path`. Across file systems, copy it atomically instead; the caller deletes the original."""
    target_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        source_path.rename(target_path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with write_atomically(target_path) as temporary_path:
            shutil.copyfile(source_path, temporary_path)
