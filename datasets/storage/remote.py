"""Gives access to a source at an fsspec URL. Each requested file is mirrored in the cache, and updated on change."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec

from ...schemas.errors import AgelineError
from ..file_io import FileSlice, read_json, write_atomically, write_json
from ..file_types import is_system_file, normalize_file_name
from ..hashing import hash_file, hash_json
from .archive import ArchiveFiles, is_archive
from .base import SourceFiles

MAX_CONCURRENT_COPIES = 16
# The metadata fields that change with a file's content, as the various fsspec file systems name them.
_VERSION_FIELDS = (
    "size",
    "ETag",
    "etag",
    "md5Hash",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "created",
)


class RemoteFiles(SourceFiles):
    """The files at `url`, which fsspec has resolved to `path` on `filesystem`."""

    def __init__(self, url: str, filesystem: Any, path: str, is_file: bool, cache_directory: Path) -> None:
        super().__init__(cache_directory)
        self._url = url
        self._filesystem = filesystem
        self._mirror_directory = cache_directory / "remote" / hash_json(url)[:16]
        if is_file:
            self._root, self.entry_file = posixpath.split(path)
        else:
            self._root = path.rstrip("/")
        self._mirror_index = read_json(self._mirror_directory / "copies.json")
        """The version and checksum of each mirrored file, by name."""
        self._fetched_files: dict[str, FileSlice | None] = {}

    def names(self) -> list[str]:
        if self.entry_file:
            return [self.entry_file]
        return sorted(name for name in self._listing if name and not name.endswith("/") and not is_system_file(name))

    def prefetch(self, names: list[str]) -> None:
        allowed_names = {posixpath.normpath(name) for name in names if name and self._is_read_allowed(name)}
        with ThreadPoolExecutor(MAX_CONCURRENT_COPIES) as pool:
            list(pool.map(self._fetch_file, allowed_names))

    def close(self) -> None:
        write_json(self._mirror_directory / "copies.json", dict(sorted(self._mirror_index.items())), indent=None)

    @cached_property
    def _listing(self) -> dict[str, dict[str, Any]]:
        """The metadata of each remote file, by name. With an `entry_file`, only a missing file triggers the listing."""
        if "http" in self._filesystem.protocol and self.entry_file:
            return {}
        with suppress(FileNotFoundError), _translate_remote_errors(self._url):
            info_by_path = self._filesystem.find(self._root, detail=True)
            return {path.removeprefix(self._root).lstrip("/"): file_info for path, file_info in info_by_path.items()}
        return {}

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._listing:
            names[normalize_file_name(name)].append(name)
        return names

    def _find_file(self, name: str) -> FileSlice | None:
        if not self._is_read_allowed(name):
            raise self._deny_access(self._get_url(name))
        name = posixpath.normpath(name)
        file_slice = self._fetch_file(name)
        if file_slice:
            return file_slice
        matches = self._names_by_normalized_name.get(normalize_file_name(name), [])
        return self._fetch_file(matches[0]) if len(matches) == 1 else None

    def _is_read_allowed(self, name: str) -> bool:
        # An HTTP client or server may interpret %2e%2e as the parent directory, so check the decoded name too.
        return all(
            not posixpath.normpath(path).startswith("../") or self._is_allowed(self._get_url(path))
            for path in (name, unquote(name))
        )

    def _get_url(self, name: str) -> str:
        root_url = posixpath.dirname(self._url) if self.entry_file else self._url.rstrip("/")
        return _join_remote_path(root_url, posixpath.normpath(name))

    def _fetch_file(self, name: str) -> FileSlice | None:
        if name not in self._fetched_files:
            try:
                self._fetched_files[name] = self._sync_file(name)
            except FileNotFoundError:
                self._fetched_files[name] = None
        return self._fetched_files[name]

    def _sync_file(self, name: str) -> FileSlice | None:
        """Return the mirrored copy of `name`, after downloading it if it is missing or outdated."""
        remote_path = _join_remote_path(self._root, name)
        mirror_path = get_mirror_file_path(self._mirror_directory, name)
        with _translate_remote_errors(self._url):
            if self.entry_file or name.startswith("../"):
                file_info = self._filesystem.info(remote_path)
            else:
                file_info = self._listing.get(name)
        if not file_info or file_info["type"] != "file":
            return None
        version = str([file_info.get(field) for field in _VERSION_FIELDS])
        if not mirror_path.is_file() or self._mirror_index.get(name, [None])[0] != version:
            with write_atomically(mirror_path) as temporary_path, _translate_remote_errors(self._url):
                self._filesystem.get_file(remote_path, str(temporary_path))
            self._mirror_index[name] = [version, hash_file(mirror_path)]
        return FileSlice(str(mirror_path), 0, mirror_path.stat().st_size, self._mirror_index[name][1], is_cached=True)


def open_remote_files(url: str, cache_directory: Path) -> SourceFiles | None:
    """Return the files at `url`, or None if it does not exist. An archive is downloaded immediately."""
    try:
        with _translate_remote_errors(url):
            filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False)
            is_file = filesystem.info(path)["type"] == "file"
    except FileNotFoundError:
        return None
    files = RemoteFiles(url, filesystem, path, is_file, cache_directory)
    if files.entry_file and is_archive(files.entry_file):
        archive_slice = files.blob(files.entry_file)
        if archive_slice:
            files.close()
            return ArchiveFiles(Path(files.entry_file), cache_directory, archive_slice)
    return files


def get_mirror_file_path(mirror_directory: Path, name: str) -> Path:
    return mirror_directory / hash_json(name)[:32]


@contextmanager
def _translate_remote_errors(url: str) -> Iterator[None]:
    """Convert each exception to `AgelineError`, except a `FileNotFoundError` that no other `OSError` caused.

    A store that denies access or is unreachable must not count as absent: an optional source would lose its shards.
    """
    try:
        yield
    except Exception as error:  # Each file system has its own exception types.
        if isinstance(error, AgelineError):
            raise
        if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError):
            raise
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        message = f"Cannot read {url}: {str(cause).rstrip('.')}."
        if url.startswith("s3"):
            message += " Check the AWS_* variables or ~/.aws; for a public bucket, set FSSPEC_S3_ANON=true."
        raise AgelineError(message) from error


def _join_remote_path(root: str, name: str) -> str:
    """Join `root` and `name`, resolving each leading `../`, which remote stores do not support.

    `normpath` cannot be used, because it would collapse the slashes of a `root` that begins with `https://`.
    """
    while name.startswith("../"):
        root = posixpath.dirname(root)
        name = name.removeprefix("../")
    return f"{root}/{name}"
