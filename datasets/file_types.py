"""Classifies files by name as photos, videos or system files."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..schemas.reasons import Reason, Rejected

MAX_PHOTO_BYTES = 2**29
PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".jp2"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".flv", ".ogv", ".wmv", ".mxf", ".dv"),
)
_SYSTEM_FILE_PATTERN = re.compile(r"(^|/)(\.[^./]|__MACOSX/|@eaDir/|~\$|(?i:thumbs\.db|desktop\.ini)$)")


def check_photo_size(size_bytes: int) -> None:
    """Raise `Rejected` if `size_bytes` exceeds MAX_PHOTO_BYTES."""
    if size_bytes > MAX_PHOTO_BYTES:
        raise Rejected(Reason.TOO_LARGE, f"file size is over the limit of {MAX_PHOTO_BYTES >> 20} MB for a photo")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def iter_media_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths`, replacing each directory by the photos and videos under it. One with none is yielded itself."""
    for path in paths:
        candidates = (file for file in path.rglob("*") if file.suffix.lower() in (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES))
        media_files = [
            file for file in candidates if file.is_file() and not is_system_file(file.relative_to(path).as_posix())
        ]
        yield from sorted(media_files) or [path]


def is_system_file(relative_path: str) -> bool:
    """Return whether a POSIX path is hidden, or is a metadata file of an operating system or an office program."""
    return bool(_SYSTEM_FILE_PATTERN.search(relative_path))


def normalize_file_name(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as the same file."""
    return unicodedata.normalize("NFC", name).casefold()
