"""The caches under `.cache`: their keys, their pruning, and the pack format of those that hold users' media."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import IO, Any

from ..schemas.errors import AgelineError
from ..schemas.reasons import Reason, Rejected
from .file_io import FileSlice, read_json, write_atomically, write_json
from .fingerprint import get_library_version
from .hashing import hash_bytes, hash_json

MAX_UNUSED_AGE_S = 30 * 86400
CHECKSUM_PREFIX_LENGTH = 24

Metadata = dict[str, Any]
PartLocation = tuple[int, int, str]
"""A part's offset, size and checksum in its pack."""


class CacheName(StrEnum):
    """Every cache of derived data. `forget` iterates over these, so a new cache must be listed here."""

    CROPS = "crops"
    CLIPS = "clips"
    FRAMES = "footage"
    FEATURES = "features"
    ESTIMATES = "estimates"
    CHECKPOINTS = "checkpoints"

    @property
    def is_packed(self) -> bool:
        """Whether it is a `PackedCache`, from which single inputs can be erased."""
        return self in (CacheName.CROPS, CacheName.CLIPS, CacheName.FRAMES)


def open_cache_directory(
    cache_root: Path, name: CacheName, settings: Any, version: Any, libraries: Iterable[str] = ()
) -> Path:
    """Create and return the directory for results of `settings`, and delete the cache's superseded directories.

    `version` and the versions of `libraries` identify the code. A directory is superseded if it has the same
    `settings` under other code, or has not been opened for MAX_UNUSED_AGE_S.
    """
    settings_key = hash_json(settings)[:16]
    code_key = hash_json(version, {library: get_library_version(library) for library in libraries})[:8]
    directory = cache_root / name / f"{settings_key}-{code_key}"
    directory.mkdir(parents=True, exist_ok=True)
    directory.touch()
    for other in set(directory.parent.iterdir()) - {directory}:
        with suppress(FileNotFoundError):  # Another process may be pruning too.
            if other.name.startswith(settings_key) or time.time() - other.stat().st_mtime > MAX_UNUSED_AGE_S:
                shutil.rmtree(other, ignore_errors=True)
    return directory


def create_entry_id(file: FileSlice, *options: Any) -> str:
    """Return the id of the result for `file` under `options`. `forget` finds it by its checksum prefix."""
    return file.sha256[:CHECKSUM_PREFIX_LENGTH] + hash_bytes(repr(options).encode())[:16]


class PackWriter:
    """Collects entries. Each is JSON metadata with binary parts, or a rejection."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.entries: dict[str, Metadata] = {}

    def write_part(self, data: bytes) -> PartLocation:
        offset = self._file.tell()
        self._file.write(data)
        return offset, len(data), hash_bytes(data)

    def add_entry(self, entry_id: str, metadata: Metadata, parts: Iterable[PartLocation]) -> None:
        self.entries[entry_id] = {"metadata": metadata, "parts": list(parts)}

    def add_rejection(self, entry_id: str, rejected: Rejected) -> None:
        self.entries[entry_id] = {"rejected": [rejected.reason, rejected.detail]}


@contextmanager
def write_pack(directory: Path, entry_ids: Iterable[str]) -> Iterator[PackWriter]:
    """Write one immutable pack: a `.pack` file of parts, and then the `.index` file that makes it visible."""
    pack_path = _get_pack_path(directory, entry_ids)
    with write_atomically(pack_path) as temporary_path, temporary_path.open("wb") as file:
        writer = PackWriter(file)
        yield writer
        size = file.tell()
    write_json(pack_path.with_suffix(".index"), {"size": size, "entries": writer.entries}, indent=None)


class PackedCache[T]:
    """Reads a directory of packs. `decode` makes a result from an entry's metadata and parts."""

    def __init__(self, directory: Path, decode: Callable[[Metadata, list[FileSlice]], T]) -> None:
        self.directory = directory
        self.outcomes: dict[str, T | Rejected] = {}
        self._decode = decode
        self._loaded_paths: set[Path] = set()

    def refresh(self) -> None:
        """Load the packs written since the last call. A damaged pack is skipped, so its entries are computed again."""
        for index_path in sorted(set(self.directory.glob("*.index")) - self._loaded_paths):
            for entry_id, entry in _read_entries(index_path).items():
                self._loaded_paths.add(index_path)
                if "rejected" in entry:
                    reason, detail = entry["rejected"]
                    self.outcomes[entry_id] = Rejected(Reason(reason), detail)
                else:
                    self.outcomes[entry_id] = self._decode(entry["metadata"], _locate_parts(index_path, entry))

    def get_outcome(self, entry_id: str) -> T | Rejected:
        """Return the outcome of an entry that this build has computed or found."""
        if entry_id not in self.outcomes:
            raise AgelineError(f"The cache directory {self.directory} changed during the build. Run the build again.")
        return self.outcomes[entry_id]


def retain_entries(directory: Path, is_retained: Callable[[str], bool]) -> None:
    """Rewrite the packs in `directory` to hold only the retained entries, and delete every other file."""
    retained_stems = set()
    for index_path in sorted(directory.glob("*.index")):
        entries = _read_entries(index_path)
        retained = {entry_id: entry for entry_id, entry in entries.items() if is_retained(entry_id)}
        with suppress(AgelineError):  # A pack with a damaged part is deleted whole.
            if 0 < len(retained) < len(entries):
                _copy_entries(index_path, retained)
            if retained:
                retained_stems.add(_get_pack_path(directory, retained).stem)
    for path in directory.iterdir():
        if path.stem not in retained_stems:
            path.unlink()


def _copy_entries(index_path: Path, entries: dict[str, Metadata]) -> None:
    with write_pack(index_path.parent, entries) as pack:
        for entry_id, entry in entries.items():
            parts = [pack.write_part(part.read()) for part in _locate_parts(index_path, entry)]
            pack.entries[entry_id] = entry | {"parts": parts}


def _get_pack_path(directory: Path, entry_ids: Iterable[str]) -> Path:
    return directory / f"{hash_json(sorted(entry_ids))[:24]}.pack"


def _read_entries(index_path: Path) -> dict[str, Metadata]:
    """Return a pack's entries by id, or none if either of its files is damaged."""
    index = read_json(index_path)
    pack_path = index_path.with_suffix(".pack")
    return index["entries"] if pack_path.is_file() and pack_path.stat().st_size == index.get("size") else {}


def _locate_parts(index_path: Path, entry: Metadata) -> list[FileSlice]:
    pack_path = sys.intern(str(index_path).removesuffix(".index") + ".pack")  # Shared by all parts of the pack.
    return [FileSlice(pack_path, *location, is_cached=True) for location in entry.get("parts", ())]
