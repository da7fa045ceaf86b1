"""Publishes a validated data set from a staging directory, reads the published one, and locks the workspace."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from ...schemas.build_settings import CropSettings
from ...schemas.dataset_files import (
    PROVENANCE_FILE,
    REJECTS_SCHEMA,
    Provenance,
    ShardIndex,
    ShardMetadata,
    create_record_table,
    get_index_path,
    load_index,
)
from ...schemas.errors import AgelineError
from ...schemas.reasons import RejectRecord
from ...schemas.record import Modality, Record, Split
from ...schemas.workspace import Workspace
from ..cache import CacheName
from ..download.store import migrate_downloads
from ..file_io import read_json, write_atomically, write_json
from ..hashing import hash_sample_key
from ..summaries.frame_sampling import SAMPLED_FRAME_SETTINGS

STAGING_DIRECTORY = ".staging"
# Written last to the staging directory, to mark it as complete.
COMMIT_FILE = "committed"
# Glob patterns of the directories in which a killed command may leave temporary files.
WRITTEN_DIRECTORIES = (
    ".",
    "sources",
    "metrics",
    "metrics/detail/dataset",
    "data/dataset",
    "data/downloads/references",
    ".cache",
    ".cache/checksums",
    ".cache/archives",
    *(f".cache/{name}/*" for name in CacheName if name.is_packed),
)


def create_manifest_table(samples: Sequence[Record]) -> pa.Table:
    return create_record_table([sample.to_row() for sample in samples])


def write_rejects(path: Path, rejects: list[RejectRecord]) -> None:
    _write_parquet(path, pa.Table.from_pylist([vars(reject) for reject in sorted(rejects)], REJECTS_SCHEMA))


def read_published_shards(dataset_directory: Path) -> dict[str, ShardMetadata]:
    """Return the index entries of the published shards by path, skipping any index that is missing or damaged."""
    shards = {}
    for modality in get_args(Modality):
        with suppress(AgelineError):
            shards |= {shard.path: shard for shard in load_index(dataset_directory, modality).shards}
    return shards


def read_published_landmarks(dataset_directory: Path) -> dict[str, tuple[float, ...]]:
    """Return each published sample's `landmarks_xy`, by the checksum of its original file."""
    landmarks_by_checksum = _read_manifest_mapping(dataset_directory, "sha256", "landmarks_xy")
    return {checksum: tuple(landmarks) for checksum, landmarks in landmarks_by_checksum.items() if landmarks}


def read_published_checksums(dataset_directory: Path) -> dict[str, str]:
    """Return the checksum of each published sample's original file, by sample key."""
    return _read_manifest_mapping(dataset_directory, "key", "sha256")


def read_published_folds(dataset_directory: Path) -> dict[str, int]:
    """Return each published sample's fold, by `hash_sample_key`."""
    checksums = read_published_checksums(dataset_directory)
    folds = _read_manifest_mapping(dataset_directory, "key", "fold")
    return {hash_sample_key(key, checksums[key]): fold for key, fold in folds.items()}


def list_split_change_messages(dataset_directory: Path, samples: Sequence[Record]) -> list[str]:
    """Return a line for each of `samples` whose split differs from its published split."""
    published_splits = _read_manifest_mapping(dataset_directory, "key", "split")
    messages = [
        f"{sample.source}: {sample.origin}, from {published_splits[sample.key]} to {sample.split}"
        for sample in samples
        if published_splits.get(sample.key, sample.split) != sample.split
    ]
    return messages


def reset_staging_directory(dataset_directory: Path) -> Path:
    """Delete the staging directory, and return its path.

    It is inside `dataset_directory`, which may be a mount point, because a rename cannot cross file systems.
    """
    shutil.rmtree(dataset_directory / STAGING_DIRECTORY, ignore_errors=True)
    return dataset_directory / STAGING_DIRECTORY


def publish_dataset(
    dataset_directory: Path,
    crop_settings: CropSettings,
    shards: list[ShardMetadata],
    manifest: pa.Table,
    rejects: list[RejectRecord],
    provenance: Provenance | None = None,
) -> None:
    """Write the tables and indexes to the staging directory, and move its files to `dataset_directory`.

    If `provenance` is None, the published provenance file is kept.
    """
    staging_directory = dataset_directory / STAGING_DIRECTORY
    _write_parquet(staging_directory / "manifest.parquet", manifest)
    write_rejects(staging_directory / "rejects.parquet", rejects)
    if provenance:
        write_json(staging_directory / PROVENANCE_FILE, provenance.model_dump())
    for modality in get_args(Modality):
        index = ShardIndex(
            crop=SAMPLED_FRAME_SETTINGS if modality == "summaries" else crop_settings,
            shards=[shard for shard in shards if shard.modality == modality],
        )
        write_json(get_index_path(staging_directory, modality), index.model_dump())
    write_json(staging_directory / COMMIT_FILE, {"shards": [shard.path for shard in shards]})
    finish_publication(dataset_directory)


def finish_publication(dataset_directory: Path) -> None:
    """Move the files of a committed staging directory to `dataset_directory`. Call it again to resume after a kill.

    Readers open an index first. The indexes are deleted first and moved last, so readers never see a mix of two builds.
    """
    staging_directory = dataset_directory / STAGING_DIRECTORY
    commit = read_json(staging_directory / COMMIT_FILE)
    if not commit:
        return
    index_paths = sorted(staging_directory.glob("*/index.json"))
    for index_path in index_paths:
        (dataset_directory / index_path.parent.name).mkdir(exist_ok=True)
        get_index_path(dataset_directory, index_path.parent.name).unlink(missing_ok=True)
    current_shard_paths = {dataset_directory / path for path in commit["shards"]}
    for modality in get_args(Modality):
        for stale_path in set((dataset_directory / modality).glob("*.tar")) - current_shard_paths:
            stale_path.unlink()
    data_paths = [path for pattern in ("*/*.tar", "*.parquet", "*.json") for path in staging_directory.glob(pattern)]
    for path in (*data_paths, *index_paths):
        path.replace(dataset_directory / path.relative_to(staging_directory))
    (staging_directory / COMMIT_FILE).unlink()
    shutil.rmtree(staging_directory)


def check_dataset(dataset_directory: Path) -> None:
    """Raise `AgelineError` unless the indexes, shards and tables all exist and agree, or none of them exists."""
    if not any(any(dataset_directory.glob(pattern)) for pattern in ("*.parquet", "[!.]*/*.tar", "[!.]*/index.json")):
        return
    sample_counts = Counter(_read_manifest_mapping(dataset_directory, "key", "shard").values())
    damaged_files = [
        name for name in ("manifest.parquet", "rejects.parquet") if not _is_parquet(dataset_directory / name)
    ]
    for modality in get_args(Modality):
        if not get_index_path(dataset_directory, modality).is_file():
            damaged_files.append(f"{modality}/index.json")
            continue
        for shard in load_index(dataset_directory, modality).shards:
            shard_path = dataset_directory / shard.path
            if not shard_path.is_file() or shard_path.stat().st_size != shard.bytes:
                damaged_files.append(shard.path)
            if sample_counts.pop(shard.path, 0) != shard.samples:
                damaged_files.append("manifest.parquet")
    if sample_counts:  # The manifest names shards that no index lists.
        damaged_files.append("manifest.parquet")
    if damaged_files:
        raise AgelineError(
            f"The data set is damaged: {dataset_directory / damaged_files[0]} is missing or does not match the "
            "other files, so nothing is changed. Run `dvc checkout --force`, or `ageline build` with the raw files."
        )


def is_source_published(dataset_directory: Path, source_name: str) -> bool:
    """Return whether any file of the data set, even of a damaged one, has inputs of `source_name`."""
    if any(any(dataset_directory.glob(f"[!.]*/{source_name}-{split}-{'[0-9]' * 6}.tar")) for split in get_args(Split)):
        return True
    for file_name in ("manifest.parquet", "rejects.parquet"):
        with suppress(OSError, pa.ArrowException):
            table = pq.read_table(dataset_directory / file_name, columns=["source"])
            if source_name in table["source"].unique().to_pylist():
                return True
    return False


@contextmanager
def lock_workspace(workspace: Workspace) -> Iterator[None]:
    """Hold the lock that keeps two commands from changing the data set concurrently.

    On entry, delete the temporary files of a killed command, and complete its publication. Queued DVC experiments
    share the lock with their workspace, and wait for it.
    """
    workspace.cache_directory.mkdir(exist_ok=True)
    try:
        lock = FileLock(workspace.cache_directory / "build.lock").acquire(
            blocking=workspace.main_root != workspace.root
        )
    except Timeout:
        raise AgelineError("Another build is running in this workspace. Wait for it to finish.") from None
    with lock:
        for pattern in WRITTEN_DIRECTORIES:
            for temporary_path in workspace.root.glob(f"{pattern}/.{'?' * 32}.part"):
                temporary_path.unlink()
        finish_publication(workspace.dataset_directory)
        migrate_downloads(workspace)
        yield


def _is_parquet(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException):
        return bool(pq.read_schema(path))
    return False


def _read_manifest_mapping(dataset_directory: Path, key_column: str, value_column: str) -> dict[str, Any]:
    """Return the manifest's `value_column` by its `key_column`, or an empty dictionary if it is unreadable."""
    try:
        columns = pq.read_table(dataset_directory / "manifest.parquet", columns=[key_column, value_column]).to_pydict()
    except OSError, pa.ArrowException:
        return {}
    return dict(zip(columns[key_column], columns[value_column], strict=True))


def _write_parquet(path: Path, table: pa.Table) -> None:
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, compression="zstd")
