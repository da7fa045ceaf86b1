"""The input index: a CSV file per source in Git, with one line per input, for comparing commits without their data.

Every hash in it depends on a file's bytes or on the source's salt, so the repository cannot confirm a guessed name.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, get_args

from ...schemas.dataset_files import Provenance
from ...schemas.reasons import Reason, RejectRecord
from ...schemas.record import Record, Split
from ...schemas.workspace import Workspace
from ..file_io import write_bytes
from ..hashing import hash_json, hash_sample_key
from ..overrides.denylist import create_forgotten_reject

INPUT_INDEX_HEADER = ["id", "fate", "key", "label", "fold"]  # A stored format; "fate" is `InputStatus.status`.
ORIGIN_HASH_DIGITS = 10
HASHED_AGE_FIELDS = ("age", "age_min", "age_max")
HASHED_LABEL_FIELDS = (*HASHED_AGE_FIELDS, "person", "gender", "population", "frames")
SPLITS = get_args(Split)


class InputStatus(NamedTuple):
    """One line of the input index."""

    id: str
    """A salted hash of the origin."""
    status: str
    """The split of a kept input, or the reason of a rejected one."""
    key: str = ""
    """The result of `hash_sample_key`, if the file was read. The methods' detail files use the same keys."""
    label: str = ""
    """A hash of the age and the file, a dot, and a salted hash of all labels."""
    fold: str = ""

    @property
    def is_kept(self) -> bool:
        return self.status in SPLITS


def write_input_index(
    workspace: Workspace, records: Iterable[Record], rejects: Iterable[RejectRecord], provenance: Provenance
) -> None:
    """Write the input index of each source in `records` and `rejects`, and delete those of other sources."""
    entries_by_source: dict[str, list[InputStatus]] = defaultdict(list)
    for record in records:
        salt = provenance.sources[record.source].salt
        age_hash = hash_json(record.sha256, [getattr(record, name, None) for name in HASHED_AGE_FIELDS])[:4]
        label_hash = hash_json(salt, record.key, [getattr(record, name, None) for name in HASHED_LABEL_FIELDS])[:4]
        origin_id = _hash_origin(salt, create_forgotten_reject(record.source, record.origin).origin)
        key = hash_sample_key(record.key, record.sha256)
        entries_by_source[record.source].append(
            InputStatus(origin_id, record.split, key, f"{age_hash}.{label_hash}", str(record.fold))
        )
    for reject in rejects:
        is_forgotten = reject.reason == Reason.FORGOTTEN
        masked_origin = reject.origin if is_forgotten else create_forgotten_reject(reject.source, reject.origin).origin
        origin_id = _hash_origin(provenance.sources[reject.source].salt, masked_origin)
        key = hash_sample_key(reject.key, reject.sha256) if reject.sha256 and not is_forgotten else ""
        entries_by_source[reject.source].append(InputStatus(origin_id, reject.reason, key))
    current_paths = {_get_input_index_path(workspace, source_name) for source_name in entries_by_source}
    for stale_path in set(list_input_index_files(workspace).values()) - current_paths:
        stale_path.unlink()
    for source_name, entries in entries_by_source.items():
        text = "".join(f"{','.join(row)}\n" for row in (INPUT_INDEX_HEADER, *sorted(entries)))
        write_bytes(_get_input_index_path(workspace, source_name), text.encode())


def list_input_index_files(workspace: Workspace) -> dict[str, Path]:
    """Return the path of each input index, by source name."""
    return {path.stem: path for path in sorted(workspace.get_detail_directory("dataset").glob("*.csv"))}


def read_input_index(path: Path) -> list[InputStatus]:
    """Return the entries in `path`, or raise `ValueError` if the file is damaged.

    A file of Ageline 0.4 has no folds, and its label hashes are not comparable, so both fields are left empty.
    """
    header, *rows = (line.split(",") for line in path.read_text(encoding="ascii").splitlines())
    if header not in (INPUT_INDEX_HEADER, INPUT_INDEX_HEADER[:-1]) or any(len(row) != len(header) for row in rows):
        raise ValueError(f"{path} has an unknown header, or a row whose column count differs from the header's")
    return [InputStatus(*row) if "fold" in header else InputStatus(*row[:3]) for row in rows]


def _hash_origin(salt: str, masked_origin: str) -> str:
    """Return the `id` of an input. It is empty if the source has no salt, because none of its files was read."""
    return hash_json(salt, masked_origin)[:ORIGIN_HASH_DIGITS] if salt else ""


def _get_input_index_path(workspace: Workspace, source_name: str) -> Path:
    return workspace.get_detail_directory("dataset") / f"{source_name}.csv"
