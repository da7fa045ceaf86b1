"""Opens the `SourceFiles` implementation that suits a source's `path`."""

import posixpath
from pathlib import Path

from ...schemas.sources import Source
from ...schemas.workspace import Workspace
from .archive import ArchiveFiles, NestedArchiveFiles, is_archive
from .base import SourceFiles
from .local import DirectoryFiles


def resolve_local_path(path: str, workspace: Workspace) -> Path | None:
    """Return `path` resolved against the workspace root, or None if it is a remote URL."""
    path = path.removeprefix("file://")
    return None if "://" in path else workspace.main_root / Path(path.replace("\\", "/")).expanduser()


def open_source_files(path: str, workspace: Workspace) -> SourceFiles | None:
    """Return the files at the local path or URL `path`, or None if it does not exist."""
    local_path = resolve_local_path(path, workspace)
    if local_path is None:
        from .remote import open_remote_files

        return open_remote_files(path, workspace.cache_directory)
    return open_local_files(local_path, workspace.cache_directory) if local_path.exists() else None


def open_local_files(path: Path, cache_directory: Path) -> SourceFiles:
    if path.is_file() and is_archive(path.name):
        return ArchiveFiles(path, cache_directory)
    return DirectoryFiles(path, cache_directory)


def open_nested_files(files: SourceFiles, source: Source, workspace: Workspace) -> NestedArchiveFiles:
    """Return the view of `files` that a kind reads: with nested archives expanded, under the settings of `source`."""
    allowed_paths = list(source.allow_paths)
    if source.labels:  # The user has named this file in params.yaml, so it may be outside the source.
        allowed_paths.append(posixpath.join(source.path, source.labels))
    local_paths = [resolve_local_path(path, workspace) for path in allowed_paths]
    files.allowed_paths = [
        str(local_path.resolve()) if local_path else path
        for path, local_path in zip(allowed_paths, local_paths, strict=True)
    ]
    files.encoding = source.encoding
    return NestedArchiveFiles(files)
