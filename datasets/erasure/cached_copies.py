"""Overwrites forgotten files with zeros in the cached copies of archives and remote stores.

The listings keep each file's checksum, so a build can identify a zero-filled file without reading or fetching it.
"""

from collections.abc import Callable
from pathlib import Path

from ..file_io import READ_CHUNK_BYTES, read_json
from ..storage.remote import get_mirror_file_path


def zero_fill_cached_copies(cache_directory: Path, is_forgotten: Callable[[str], bool]) -> None:
    """Zero-fill each cached file whose checksum `is_forgotten`, and each cached archive that contains such a file.

    The other members of such an archive remain readable, because they have already been extracted.
    """
    listings = {path: read_json(path) for path in cache_directory.glob("archives/*.json")}
    affected_archive_checksums: set[str] = set()

    def must_erase(checksum: str) -> bool:
        return is_forgotten(checksum) or checksum in affected_archive_checksums

    while True:  # Each pass adds the archives of one more nesting level.
        archive_checksums = {
            listing["is"][0]
            for listing in listings.values()
            if "is" in listing and any(must_erase(checksum) for _, _, checksum in listing["places"].values())
        }
        if archive_checksums <= affected_archive_checksums:
            break
        affected_archive_checksums.update(archive_checksums)
    for listing_path, listing in listings.items():
        for offset, size, checksum in listing.get("places", {}).values():
            if must_erase(checksum):
                _zero_fill_range(listing_path.with_suffix(".bin"), offset, size)
    for index_path in cache_directory.glob("remote/*/copies.json"):
        for name, (_, checksum) in read_json(index_path).items():
            if must_erase(checksum):
                mirror_path = get_mirror_file_path(index_path.parent, name)
                if mirror_path.is_file():
                    _zero_fill_range(mirror_path, 0, mirror_path.stat().st_size)


def delete_unindexed_copies(cache_directory: Path) -> None:
    """Delete the extracted archives and mirrored files that no listing covers, because their content is unknown."""
    for extracted_path in cache_directory.glob("archives/*.bin"):
        if "is" not in read_json(extracted_path.with_suffix(".json")):
            extracted_path.unlink()
    for mirror_directory in cache_directory.glob("remote/*"):
        index_path = mirror_directory / "copies.json"
        indexed_paths = {get_mirror_file_path(mirror_directory, name) for name in read_json(index_path)}
        existing_paths = {path for path in mirror_directory.rglob("*") if path.is_file()}
        for path in existing_paths - indexed_paths - {index_path}:
            path.unlink()


def _zero_fill_range(path: Path, offset: int, size: int) -> None:
    """Write zeros from the end of the range, so that a first chunk of zeros proves that the whole range is done."""
    if not path.is_file():
        return
    with path.open("r+b") as file:
        file.seek(offset)
        if not any(file.read(min(size, READ_CHUNK_BYTES))):
            return
        for chunk_start in reversed(range(0, size, READ_CHUNK_BYTES)):
            file.seek(offset + chunk_start)
            file.write(bytes(min(READ_CHUNK_BYTES, size - chunk_start)))
