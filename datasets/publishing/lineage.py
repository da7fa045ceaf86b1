"""Looks up inputs in the published manifest and rejects, by person, key, origin or file content."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...schemas.dataset_files import concatenate_record_tables
from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, RejectRecord
from ..file_types import normalize_file_name
from ..hashing import hash_file
from ..person_names import get_fuzzy_identity_key, normalize_name_case

MAX_SUGGESTION_CANDIDATES = 50_000


@dataclass(eq=False, slots=True)
class InputEntry:
    """One kept or rejected input."""

    source: str
    origin: str
    person: str | None = None
    sha256: str | None = None
    key: str | None = None
    group: str | None = None
    manifest_row: int | None = None
    """The row index in the manifest, if the input is kept."""
    reason: str | None = None
    detail: str = ""
    duplicate_of: str | None = None
    split: str | None = None
    """The fixed split of a rejected input, if it has one."""

    @property
    def qualified_name(self) -> str:
        return f"{self.source}: {self.origin}"

    def to_reject(self) -> RejectRecord:
        return RejectRecord(self.source, self.origin, Reason(self.reason), self.detail, self.duplicate_of, self.split)


class ManifestIndex:
    """The entries of `manifest.parquet` and `rejects.parquet`."""

    def __init__(self, dataset_directory: Path, rejects_path: Path | None = None) -> None:
        """Read the tables in `dataset_directory` or, if given, only `rejects_path`, the rejects of a failed build."""
        self.manifest = None if rejects_path else _read_optional_parquet(dataset_directory / "manifest.parquet")
        rejects = _read_optional_parquet(rejects_path or dataset_directory / "rejects.parquet")
        self.rejects = None if rejects is None else migrate_rejects(rejects)
        self.kept_entries: list[InputEntry] = []
        self.rejected_entries: list[InputEntry] = []
        if self.manifest is not None:
            columns = self.manifest.select(["source", "origin", "person", "sha256", "key", "group"]).to_pydict()
            rows = zip(*columns.values(), strict=True)
            original_names = concatenate_record_tables([self.manifest])["duplicate_of"].to_pylist()
            self.kept_entries = [
                InputEntry(*row_values, manifest_row=index, duplicate_of=original_names[index])
                for index, row_values in enumerate(rows)
            ]
        if self.rejects is not None:
            self.rejected_entries = [InputEntry(**row) for row in self.rejects.to_pylist()]

    @property
    def entries(self) -> list[InputEntry]:
        return [*self.kept_entries, *self.rejected_entries]

    def get_record(self, entry: InputEntry) -> dict[str, Any]:
        """Return the manifest row of `entry`, or an empty dictionary if it has none."""
        if self.manifest and entry.manifest_row is not None:
            return self.manifest.slice(entry.manifest_row, 1).to_pylist()[0]
        return {}

    def get_duplicate_set_key(self, entry: InputEntry) -> str | InputEntry:
        """Return a key that is equal for all duplicates of one photo."""
        # Deduplication precedes these rejections, so other copies may name such an entry.
        may_be_original = entry.reason in (None, Reason.LEAK, Reason.LOOKALIKE)
        return entry.duplicate_of or (entry.qualified_name if may_be_original else entry)

    def list_duplicates(self, entry: InputEntry) -> list[InputEntry]:
        """Return the other inputs that the build found to be the same photo as `entry`."""
        duplicate_set = self._duplicate_sets.get(self.get_duplicate_set_key(entry), [])
        return [duplicate for duplicate in duplicate_set if duplicate is not entry]

    @cached_property
    def _duplicate_sets(self) -> dict[str | InputEntry, list[InputEntry]]:
        duplicate_sets = defaultdict(list)
        for entry in self.entries:
            duplicate_sets[self.get_duplicate_set_key(entry)].append(entry)
        return duplicate_sets


def migrate_rejects(rejects: pa.Table) -> pa.Table:
    """Add the column `duplicate_of` to a table of Ageline 0.4, which has that information only in `detail`."""
    if "duplicate_of" in rejects.column_names:
        return rejects
    duplicate_reasons = (Reason.DUPLICATE, Reason.NEAR_DUPLICATE, Reason.AGE_CONFLICT)
    # The prefix is a stored format. The rejects of one age conflict share their detail, so it serves as their key.
    duplicate_set_keys = [
        row["detail"].removeprefix("a copy of ") if row["reason"] in duplicate_reasons else None
        for row in rejects.to_pylist()
    ]
    return rejects.append_column("duplicate_of", pa.array(duplicate_set_keys, pa.string()))


def find_entries_by_person(entries: Iterable[InputEntry], query: str) -> list[InputEntry]:
    """Return the entries whose person is `query`, in any letter case. A prefix, as in `fgnet:001`, selects a source."""
    entries = list(entries)
    source_name, person = _split_source_prefix(entries, query)
    person = normalize_name_case(person)
    return [
        entry
        for entry in entries
        if source_name in (None, entry.source) and entry.person and normalize_name_case(entry.person) == person
    ]


def find_entries_by_input(
    entries: Iterable[InputEntry], query: str, match_longer_paths: bool = True
) -> list[InputEntry]:
    """Return the entries that `query` names: a file on disk, a key, an origin, or the trailing part of an origin.

    With `match_longer_paths`, `query` may also be a path that ends in an origin.
    """
    entries = list(entries)
    source_name, name = _split_source_prefix(entries, query)
    entries = [entry for entry in entries if source_name in (None, entry.source)]
    query_path = _normalize_lookup_path(name)
    if checksum := hash_file_if_readable(name):
        absolute_path = _normalize_lookup_path(Path(name).absolute().as_posix())
        return [
            entry
            for entry in entries
            if entry.sha256 == checksum
            or (not entry.sha256 and absolute_path.endswith(_normalize_lookup_path(entry.origin)))
        ]
    if exact_matches := [entry for entry in entries if name in (entry.origin, entry.key)]:
        return exact_matches
    if "://" in name:
        return []
    origin_paths = ((entry, _normalize_lookup_path(entry.origin)) for entry in entries)
    return [
        entry
        for entry, origin_path in origin_paths
        if origin_path.endswith(query_path) or (match_longer_paths and query_path.endswith(origin_path))
    ]


def hash_file_if_readable(path: str) -> str | None:
    try:
        return hash_file(path)
    except OSError, ValueError:
        return None


def format_spelling_suggestions(entries: list[InputEntry], query: str) -> str:
    """Return a sentence, with a leading space, that suggests names similar to `query`, or "" if there are none."""
    file_names = {posixpath.basename(entry.origin) for entry in entries[:MAX_SUGGESTION_CANDIDATES]}
    name = _split_source_prefix(entries, query)[1]
    people = {entry.person for entry in entries if entry.person}
    suggestions = sorted(
        person for person in people if get_fuzzy_identity_key("", person) == get_fuzzy_identity_key("", name)
    )[:3]
    suggestions = suggestions or get_close_matches(posixpath.basename(name), people | file_names, n=3, cutoff=0.8)
    message = f" Did you mean {' or '.join(map(repr, suggestions))}?"
    return message if suggestions else ""


def _split_source_prefix(entries: list[InputEntry], query: str) -> tuple[str | None, str]:
    """Split `source:name`. Return `(None, query)` if the prefix is not the source of one of `entries`."""
    prefix, _, name = query.partition(":")
    is_source = name and not name.startswith("//") and any(entry.source == prefix for entry in entries)
    return (prefix, name.strip()) if is_source else (None, query)


def _normalize_lookup_path(path: str) -> str:
    """Return `path` normalized, with a leading slash so that `endswith` matches only whole components."""
    return "/" + normalize_file_name(path.replace("\\", "/")).removeprefix("./").removeprefix("/")


def _read_optional_parquet(path: Path) -> pa.Table | None:
    try:
        return pq.ParquetFile(path).read() if path.is_file() else None
    except (OSError, pa.ArrowException) as error:
        raise AgelineError(f"{path} is damaged. Run `dvc checkout`, or `ageline build`.") from error
