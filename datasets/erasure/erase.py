"""Removes forgotten inputs from the published shards, the downloads and the cache. The raw files are not required."""

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from ...schemas.dataset_files import Provenance, ShardMetadata, concatenate_record_tables, load_index, load_provenance
from ...schemas.reasons import Reason, RejectRecord
from ...schemas.record import get_fixed_split
from ...schemas.sources import DownloadSettings
from ...schemas.workspace import Workspace
from ..cache import CHECKSUM_PREFIX_LENGTH, CacheName, retain_entries
from ..download.reference_photos import get_reference_path
from ..download.store import DownloadStore, compute_download_key
from ..download.videos import get_video_directory
from ..faces.aligner import compute_alignment_job_id
from ..file_io import read_json
from ..hashing import hash_file
from ..overrides.corrections import Corrections
from ..overrides.denylist import Denylist, create_forgotten_reject
from ..publishing import publish
from ..publishing.carry_over import remove_references
from ..publishing.lineage import InputEntry, ManifestIndex
from ..shards.reader import iter_tar_members, read_shard
from ..shards.writer import ShardPlan
from .cached_copies import delete_unindexed_copies, zero_fill_cached_copies
from .inventory import InputInventory

VIDEO_DIRECTORY_PATTERN = f"videos/{'?' * 32}*"  # A hash of 32 digits, and an optional source suffix.
REDACTED_INPUT_DESCRIPTION = "a forgotten face"  # Replaces an erased input's name in the details of other rejects.


def check_affected_shards(
    dataset_directory: Path, manifest_index: ManifestIndex, erased_entries: set[InputEntry]
) -> None:
    """Raise `AgelineError` if a shard that `erase_from_shards` has to read is damaged."""
    for shard in _list_affected_shards(dataset_directory, manifest_index, erased_entries):
        read_shard(dataset_directory, shard)


def erase_from_shards(
    workspace: Workspace, manifest_index: ManifestIndex, erased_entries: set[InputEntry], denylist: Denylist
) -> list[InputEntry]:
    """Publish the data set again without `erased_entries`, and return the entries of the removed samples.

    A clip with a forgotten reference photo loses only that photo.
    """
    if manifest_index.manifest is None:
        return []
    dataset_directory = workspace.dataset_directory
    crop_settings = load_index(dataset_directory, "faces").crop
    shard_by_path = publish.read_published_shards(dataset_directory)
    erased_keys = {entry.key for entry in erased_entries if entry.key}
    staging_directory = publish.reset_staging_directory(dataset_directory)
    for shard in _list_affected_shards(dataset_directory, manifest_index, erased_entries):
        samples = _read_shard_samples(dataset_directory, shard)
        kept_samples = {
            key: remove_references(files, denylist.has_file) for key, files in samples.items() if key not in erased_keys
        }
        if kept_samples != samples:
            del shard_by_path[shard.path]
            members = [
                (f"{key}.{suffix}", data) for key, files in kept_samples.items() for suffix, data in files.items()
            ]
            if members:
                shard_plan = ShardPlan(shard.path, shard.source, shard.split, [*members])
                shard_by_path[shard.path] = shard_plan.write(staging_directory)
    removed_entries = [entry for entry in manifest_index.kept_entries if entry.key in erased_keys]
    keep_mask = pa.array([entry.key not in erased_keys for entry in manifest_index.kept_entries], pa.bool_())
    manifest = concatenate_record_tables([manifest_index.manifest.filter(keep_mask)])
    for entry in removed_entries:
        entry.split = get_fixed_split(manifest_index.get_record(entry))
    rejects = _create_redacted_rejects([*removed_entries, *manifest_index.rejected_entries], erased_entries)
    provenance = _mark_unused_corrections(workspace, manifest_index, erased_entries)
    shards = sorted(shard_by_path.values(), key=lambda shard: shard.path)
    publish.publish_dataset(dataset_directory, crop_settings, shards, manifest, rejects, provenance)
    return removed_entries


def erase_from_cache(
    workspace: Workspace, inventory: InputInventory, erased_entries: set[InputEntry], denylist: Denylist
) -> None:
    """Delete the cached data and reports that may derive from `erased_entries`.

    Only the cache entries of the remaining inputs are retained: an older version of an erased file has another
    checksum, so its entries cannot be identified.
    """
    cache_directory = workspace.cache_directory
    kept_items = [item for item in inventory.items if item.entry not in erased_entries]
    zero_fill_cached_copies(cache_directory, denylist.has_file)
    delete_unindexed_copies(cache_directory)
    photo_ids = {compute_alignment_job_id(item.blob, item.hint) for item in kept_items if item.blob and item.hint}
    video_checksums = {item.blob.sha256 for item in kept_items if item.blob and not item.hint}
    video_checksums |= _list_downloaded_video_checksums(workspace)
    video_prefixes = {checksum[:CHECKSUM_PREFIX_LENGTH] for checksum in video_checksums}

    def is_retained(entry_id: str) -> bool:
        return entry_id in photo_ids or entry_id[:CHECKSUM_PREFIX_LENGTH] in video_prefixes

    for name in CacheName:
        if name.is_packed:
            for directory in cache_directory.glob(f"{name}/*/"):
                retain_entries(directory, is_retained)
        elif (cache_directory / name).exists() and erased_entries.intersection(inventory.manifest_index.kept_entries):
            shutil.rmtree(cache_directory / name)  # Each file of this cache derives from many faces.
    if workspace.failed_rejects_path.parent.exists():
        shutil.rmtree(workspace.failed_rejects_path.parent)
    for directory in (workspace.aging_strips_directory, workspace.predictions_directory):
        shutil.rmtree(directory, ignore_errors=True)
    for path in (cache_directory / "moved.txt", workspace.suspect_labels_path, workspace.report_path):
        path.unlink(missing_ok=True)


def erase_downloads(
    workspace: Workspace,
    settings: DownloadSettings,
    inventory: InputInventory,
    erased_entries: set[InputEntry],
    denylist: Denylist,
) -> None:
    """Delete the downloads that match `erased_entries` or `denylist`.

    All other downloads are kept, even unused ones: each may be the last copy, and another branch may need it.
    """
    kept_urls = {url for item in inventory.items if item.entry not in erased_entries for url in item.video_urls}
    erased_urls = {url for item in inventory.items if item.entry in erased_entries for url in item.video_urls}
    erased_urls -= kept_urls
    erased_urls |= {entry.origin for entry in erased_entries if "://" in entry.origin}
    download_keys = {compute_download_key(url, None) for url in erased_urls}
    for directory in workspace.downloads_directory.glob("photos/*/"):
        with DownloadStore(directory) as store:
            store.delete_photos(lambda key, checksum: key in download_keys or denylist.has_file(checksum))
    video_directory_names = {get_video_directory(workspace, url, settings).name for url in erased_urls}
    for directory in workspace.downloads_directory.glob(VIDEO_DIRECTORY_PATTERN):
        metadata = read_json(directory / "video.json")
        if metadata:
            url = metadata["listing"]["url"]
            is_match = url in erased_urls or denylist.has_origin("", url) or denylist.has_file(metadata["sha256"])
        else:  # A partial download has no metadata.
            is_match = directory.name.partition("-")[0] in video_directory_names
        if is_match:
            # Delete video.json last, so that the directory still matches after an interruption.
            for path in sorted(directory.iterdir(), key=lambda path: path.name == "video.json"):
                path.unlink()
            directory.rmdir()
    reference_names = {get_reference_path(workspace.downloads_directory, url).name for url in erased_urls}
    for path in workspace.downloads_directory.glob("references/*"):
        if path.name.partition("-")[0] in reference_names or denylist.has_file(hash_file(path)):
            path.unlink()


def _list_affected_shards(
    dataset_directory: Path, manifest_index: ManifestIndex, erased_entries: set[InputEntry]
) -> list[ShardMetadata]:
    """Return the shards of `erased_entries`, and all clip shards, which may hold a forgotten reference photo."""
    shard_paths = manifest_index.manifest["shard"].to_pylist() if manifest_index.manifest is not None else []
    affected_paths = {shard_paths[entry.manifest_row] for entry in erased_entries if entry.manifest_row is not None}
    shards = publish.read_published_shards(dataset_directory).values()
    return [shard for shard in shards if shard.path in affected_paths or shard.modality == "clips"]


def _read_shard_samples(dataset_directory: Path, shard: ShardMetadata) -> dict[str, dict[str, bytes]]:
    """Return the content of each member of `shard`, by sample key and then by suffix."""
    samples: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, _, data in iter_tar_members(read_shard(dataset_directory, shard)):
        key, _, suffix = name.partition(".")
        samples[key][suffix] = data
    return samples


def _create_redacted_rejects(entries: list[InputEntry], erased_entries: set[InputEntry]) -> list[RejectRecord]:
    """Return a reject for each of `entries`, with erased inputs redacted from origins and details."""
    # Longest first, since one name may be a prefix of another.
    erased_names = sorted({entry.qualified_name for entry in erased_entries}, key=len, reverse=True)
    rejects = []
    for entry in entries:
        if entry in erased_entries:
            rejects.append(replace(create_forgotten_reject(entry.source, entry.origin), split=entry.split))
            continue
        detail = entry.detail
        if entry.reason in (Reason.LOOKALIKE, Reason.LEAK):
            for name in erased_names:
                detail = detail.replace(name, REDACTED_INPUT_DESCRIPTION)
        rejects.append(replace(entry.to_reject(), detail=detail))
    return rejects


def _mark_unused_corrections(
    workspace: Workspace, manifest_index: ManifestIndex, erased_entries: set[InputEntry]
) -> Provenance:
    """Return the provenance with the corrections of `erased_entries` marked as unused.

    Users can then delete those corrections even if the source's raw files are absent.
    """
    provenance = load_provenance(workspace.dataset_directory)
    for source_name, source_provenance in provenance.sources.items():
        source_entries = [entry for entry in erased_entries if entry.source == source_name]
        remaining_people = {
            entry.person
            for entry in manifest_index.kept_entries
            if entry.source == source_name and entry not in erased_entries
        }
        erased_origins = (entry.origin for entry in source_entries)
        erased_people = (
            entry.person for entry in source_entries if entry.person and entry.person not in remaining_people
        )
        cell_keys = Corrections(workspace, source_name).list_cell_keys(erased_origins, erased_people)
        source_provenance.unused_corrections = sorted(cell_keys.union(source_provenance.unused_corrections))
    return provenance


def _list_downloaded_video_checksums(workspace: Workspace) -> set[str]:
    metadata_paths = workspace.downloads_directory.glob(f"{VIDEO_DIRECTORY_PATTERN}/video.json")
    return {metadata["sha256"] for metadata in map(read_json, metadata_paths) if metadata}
