"""Schedules the build's parallel work in batches: alignment, clip extraction, frame sampling and shard writing.

Each function submits only the work whose result is not already cached or published.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

from ..datasets.acquisition.clip_resolver import ClipResolution, ClipResolver, ResolvedClips
from ..datasets.cache import PackedCache, create_entry_id
from ..datasets.clips.extractor import ClipExtractor, ClipJob
from ..datasets.faces.aligner import AlignedFace, AlignmentJob, AlignmentResult, PhotoAligner, compute_alignment_job_id
from ..datasets.file_io import FileSlice
from ..datasets.progress import track_progress
from ..datasets.publishing.publish import read_published_shards, reset_staging_directory
from ..datasets.shards.writer import ShardPlan, write_shards
from ..datasets.sources.input_record import VideoInput
from ..datasets.summaries.frame_sampling import SampledFrames, open_frame_cache, save_sampled_frames
from ..schemas.dataset_files import ShardMetadata
from ..schemas.errors import AgelineError
from ..schemas.reasons import Rejected, RejectRecord
from ..schemas.record import Hint, Record
from .executor import MIN_PHOTO_BYTES_PER_S, MIN_VIDEO_BYTES_PER_S, BatchJob, run_batches
from .worker_pool import WORKER_CRASH_MESSAGE

log = logging.getLogger(__name__)

# Prefect's overhead is at least 0.1 s per task, so a batch should take seconds.
MIN_ALIGN_BATCH_SIZE = 32
MAX_ALIGN_BATCH_SIZE = 768
MAX_ALIGN_BATCH_BYTES = 2**28
MAX_SAMPLING_BATCH_SIZE = 4
SHARD_BATCH_MEMBER_COUNT = 4000  # A batch of shards is submitted once it has this many tar members.
# Extracting clips from a short video takes about as long as Prefect's overhead for one task.
MAX_CUT_BATCH_SIZE = 8
MAX_CUT_BATCH_BYTES = 2**24

PendingClipResolution = tuple[VideoInput, ClipResolution, ClipJob | None]
"""A row, its suspended resolution, and the job whose result that awaits (None before the first round)."""


@dataclass
class ClipCollectionResult:
    clips: ResolvedClips = field(default_factory=list)
    rejects: list[RejectRecord] = field(default_factory=list)
    extra_clip_counts: Counter[str] = field(default_factory=Counter)
    """By source, the number of clips after the first of each video. Each counts as an input."""
    retryable_keys: dict[str, str] = field(default_factory=dict)
    """By row key, the source of each row for which the next build might find a better video or reference photo."""
    row_origin_by_clip_origin: dict[str, str] = field(default_factory=dict)


def align_photos(
    photos: list[tuple[FileSlice, Hint]],
    aligner: PhotoAligner,
    cache: PackedCache[AlignedFace],
    worker_count: int,
    description: str = "photos",
) -> list[AlignmentResult]:
    """Return the outcome of each of `photos`, aligning those that are not cached. The log calls them `description`."""
    if not photos:
        return []
    cache.refresh()
    job_ids = [compute_alignment_job_id(*photo) for photo in photos]
    pending_jobs = {
        job_id: (job_id, *photo) for job_id, photo in zip(job_ids, photos, strict=True) if job_id not in cache.outcomes
    }
    detail = f"{len(pending_jobs):,} of {len(photos):,} {description}"
    log.info("Aligning %s on %s; the rest are cached or repeated.", detail, aligner.device.upper())
    batch_job = BatchJob[AlignmentJob, None](
        "align",
        partial(aligner.align_batch, directory=cache.directory),
        lambda job: job[1].size / MIN_PHOTO_BYTES_PER_S,
    )
    failures_by_id = {}
    with track_progress("Aligning", len(pending_jobs)) as advance_progress:
        batches = _iter_align_batches(list(pending_jobs.values()), worker_count)
        for result in run_batches(batch_job, batches, worker_count):
            advance_progress(result.item_count)
            failures_by_id |= {job[0]: rejected for job, rejected in result.failed_items}
    cache.refresh()
    return [failures_by_id.get(job_id) or cache.get_outcome(job_id) for job_id in job_ids]


def collect_clips(
    rows: list[VideoInput],
    resolver: ClipResolver,
    extractor: ClipExtractor,
    crop_cache: PackedCache[AlignedFace],
    worker_count: int,
) -> ClipCollectionResult:
    """Return the clips or the reject of each of `rows`.

    Videos are downloaded one at a time in this process, while the workers extract clips from the earlier ones.
    """
    result = ClipCollectionResult()
    try:
        resolutions = _start_clip_resolutions(rows, resolver, extractor, crop_cache, worker_count)
        with track_progress("Videos", len(rows)) as advance_progress:
            scheduler = _ClipScheduler(extractor, worker_count, advance_progress)
            for row, outcome in scheduler.run_rounds(resolutions):
                if isinstance(outcome, Rejected):
                    result.rejects.append(row.create_reject(outcome))
                else:
                    result.clips += outcome
                    result.extra_clip_counts[row.source] += len(outcome) - 1
                    first_clip_input, _ = outcome[0]
                    result.row_origin_by_clip_origin[first_clip_input.origin] = row.origin
                if row.key in resolver.retryable_keys:
                    result.retryable_keys[row.key] = row.source
    finally:
        for pin_store in resolver.pins.values():
            pin_store.save()
    if rows:
        log.info("Cut %d videos for %d rows; the rest are cached or rejected.", scheduler.submitted_count, len(rows))
    return result


def sample_annotated_videos(
    videos: list[FileSlice], cache_root: Path, worker_count: int
) -> dict[str, SampledFrames | Rejected]:
    """Return each video's sampled frames by its checksum, sampling those that are not cached."""
    if not videos:
        return {}
    cache = open_frame_cache(cache_root)
    cache.refresh()
    videos_by_id = {create_entry_id(video): video for video in videos}
    pending_videos = [video for entry_id, video in videos_by_id.items() if entry_id not in cache.outcomes]
    log.info("Sampling %d of %d annotated videos; the rest are cached or repeated.", len(pending_videos), len(videos))
    batch_size = min(MAX_SAMPLING_BATCH_SIZE, 1 + len(pending_videos) // (4 * worker_count))
    batch_job = BatchJob[FileSlice, None](
        "sample",
        partial(save_sampled_frames, directory=cache.directory),
        lambda video: video.size / MIN_VIDEO_BYTES_PER_S,
    )
    with track_progress("Sampling", len(pending_videos)) as advance_progress:
        batches = map(list, batched(pending_videos, batch_size, strict=False))
        for result in run_batches(batch_job, batches, worker_count):
            advance_progress(result.item_count)
            cache.outcomes |= {create_entry_id(video): rejected for video, rejected in result.failed_items}
    cache.refresh()
    return {video.sha256: cache.get_outcome(entry_id) for entry_id, video in videos_by_id.items()}


def write_changed_shards(
    records_by_shard: dict[str, list[Record]],
    files_by_key: dict[str, dict[str, FileSlice | bytes]],
    dataset_directory: Path,
    worker_count: int,
) -> list[ShardMetadata]:
    """Write each shard that differs from the published one to the staging directory, and verify it by reading it.

    Return the metadata of all shards, changed or not, in the order of `records_by_shard`.
    """
    published_shards = read_published_shards(dataset_directory)
    staging_directory = reset_staging_directory(dataset_directory)
    shards_by_path: dict[str, ShardMetadata] = {}
    written_count = 0
    with track_progress("Sharding", len(records_by_shard)) as advance_progress:

        def iter_changed_batches() -> Iterator[list[ShardPlan]]:
            batch: list[ShardPlan] = []
            for path, records in records_by_shard.items():
                plan = ShardPlan.from_samples(records, files_by_key)
                if plan.matches_shard(published_shards.get(path), dataset_directory):
                    shards_by_path[path] = published_shards[path]
                    advance_progress(1)
                    continue
                batch.append(plan)
                if sum(len(plan.members) for plan in batch) >= SHARD_BATCH_MEMBER_COUNT:
                    yield batch
                    batch = []
            if batch:
                yield batch

        batch_job = BatchJob[ShardPlan, list[ShardMetadata]](
            "shard", partial(write_shards, output_directory=staging_directory), _compute_shard_timeout_s
        )
        for result in run_batches(batch_job, iter_changed_batches(), worker_count):
            if result.failed_items:
                raise AgelineError(WORKER_CRASH_MESSAGE)
            shards_by_path |= {shard.path: shard for written_shards in result.results for shard in written_shards}
            written_count += result.item_count
            advance_progress(result.item_count)
    log.info("Wrote %d of %d shards.", written_count, len(records_by_shard))
    return [shards_by_path[path] for path in records_by_shard]


def _iter_align_batches(jobs: list[AlignmentJob], worker_count: int) -> Iterator[list[AlignmentJob]]:
    """Yield `jobs` in batches that get smaller toward the end, so that the workers finish at the same time."""
    batch = []
    batch_bytes = 0
    for remaining_count, job in zip(reversed(range(len(jobs))), jobs, strict=True):
        batch.append(job)
        batch_bytes += job[1].size
        target_size = min(MAX_ALIGN_BATCH_SIZE, max(MIN_ALIGN_BATCH_SIZE, remaining_count // (2 * worker_count)))
        if remaining_count == 0 or batch_bytes >= MAX_ALIGN_BATCH_BYTES or len(batch) >= target_size:
            yield batch
            batch = []
            batch_bytes = 0


def _compute_shard_timeout_s(plan: ShardPlan) -> float:
    return sum(data.size for _, data in plan.members if isinstance(data, FileSlice)) / MIN_PHOTO_BYTES_PER_S


def _start_clip_resolutions(
    rows: list[VideoInput],
    resolver: ClipResolver,
    extractor: ClipExtractor,
    crop_cache: PackedCache[AlignedFace],
    worker_count: int,
) -> list[tuple[VideoInput, ClipResolution]]:
    """Fetch and align the reference photos of `rows`, and return each row with the generator of its clip jobs."""
    references_per_row = []
    with track_progress("Reference photos", len(rows)) as advance_progress:
        for row in rows:
            references_per_row.append(list(resolver.iter_references(row)))
            advance_progress(1)
    unaligned_references = [
        (reference, reference.photo)
        for references in references_per_row
        for reference in references
        if isinstance(reference.photo, FileSlice)
    ]
    photos = [(file, Hint()) for _, file in unaligned_references]
    outcomes = align_photos(photos, extractor.aligner, crop_cache, worker_count, description="reference photos")
    for (reference, _), outcome in zip(unaligned_references, outcomes, strict=True):
        reference.photo = outcome
    return [
        (row, resolver.resolve_clips(row, references)) for row, references in zip(rows, references_per_row, strict=True)
    ]


class _ClipScheduler:
    """Runs clip extraction in rounds. In each round, every row that still lacks a clip tries its next video."""

    def __init__(self, extractor: ClipExtractor, worker_count: int, advance_progress: Callable[[int], None]) -> None:
        self._cache = extractor.open_cache()
        self._worker_count = worker_count
        self._advance_progress = advance_progress
        self._batch_job = BatchJob[ClipJob, None](
            "cut",
            partial(extractor.extract_batch, directory=self._cache.directory),
            lambda job: job.video.size / MIN_VIDEO_BYTES_PER_S,
        )
        self._outcomes: list[tuple[VideoInput, ResolvedClips | Rejected]] = []
        self._submitted_job_ids: set[str] = set()
        self.submitted_count = 0

    def run_rounds(
        self, resolutions: list[tuple[VideoInput, ClipResolution]]
    ) -> list[tuple[VideoInput, ResolvedClips | Rejected]]:
        """Run every resolution to its end, and return each row with its outcome, in order of completion."""
        next_round: list[PendingClipResolution] = [(row, resolution, None) for row, resolution in resolutions]
        while next_round:
            current_round = next_round
            next_round = []
            self.submitted_count += len(self._submitted_job_ids)
            self._submitted_job_ids.clear()
            self._cache.refresh()
            batches = self._iter_batches(self._iter_next_jobs(current_round, next_round), len(current_round))
            for result in run_batches(self._batch_job, batches, self._worker_count):
                self._cache.outcomes |= {job.id: rejected for job, rejected in result.failed_items}
        return self._outcomes

    def _iter_next_jobs(
        self, current_round: list[PendingClipResolution], next_round: list[PendingClipResolution]
    ) -> Iterator[ClipJob]:
        """Yield the first uncached job of each resolution, and append the unfinished resolutions to `next_round`."""
        for row, resolution, job in current_round:
            self._advance_progress(1 if job is None else 0)
            try:
                job = job or next(resolution)
                while cached_outcome := self._cache.outcomes.get(job.id):
                    job = resolution.send(cached_outcome)
            except StopIteration as stop:
                self._outcomes.append((row, stop.value))
                continue
            except Rejected as rejected:
                self._outcomes.append((row, rejected))
                continue
            next_round.append((row, resolution, job))
            if job.id not in self._submitted_job_ids:
                self._submitted_job_ids.add(job.id)
                yield job

    def _iter_batches(self, jobs: Iterable[ClipJob], remaining_count: int) -> Iterator[list[ClipJob]]:
        """Yield `jobs` in batches that get smaller toward the end, so that the workers finish at the same time."""
        batch: list[ClipJob] = []
        for job in jobs:
            batch.append(job)
            remaining_count -= 1
            target_size = min(MAX_CUT_BATCH_SIZE, remaining_count // (2 * self._worker_count))
            if len(batch) >= target_size or sum(job.video.size for job in batch) > MAX_CUT_BATCH_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch
