"""Selects the samples among annotated videos: aligns each with its annotation by time, and groups duplicates."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ...schemas.build_settings import SplitSettings
from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import AnnotatedSample
from ..file_io import FileSlice
from ..file_types import normalize_file_name
from ..sources.input_record import AnnotatedInput
from ..summaries.annotation import encode_npy
from ..summaries.frame_sampling import SAMPLING_FPS, SampledFrames
from .selection import SampleSelection
from .similarity_search import find_similar_pairs
from .splits import CommittedDecisions, assign_split, compute_group_id

DUPLICATE_VIDEO_COSINE = 0.98
# The durations of a video and its annotation may differ by the sum of these two tolerances.
DURATION_TOLERANCE_S = 1
DURATION_TOLERANCE_FRACTION = 0.03


class _AcceptedVideo(NamedTuple):
    input: AnnotatedInput
    checksum: str
    frame_count: int
    fps: float | None
    signature: np.ndarray | None


def add_annotated_samples(
    selection: SampleSelection,
    inputs: list[AnnotatedInput],
    frames_by_checksum: dict[str, SampledFrames | Rejected],
    split_settings: SplitSettings,
    committed: CommittedDecisions | None = None,
) -> None:
    """Add a sample or a reject to `selection` for each of `inputs`.

    Duplicate videos are all kept, in one group, because each has its own annotation.
    """
    videos = []
    committed = committed or CommittedDecisions()
    for record in sorted(inputs, key=lambda record: record.key):
        if record.label.fold and record.label.fold[1] != split_settings.folds:
            raise AgelineError(
                f"Source {record.source}: its folds.json has {record.label.fold[1]} folds, but split.folds is "
                f"{split_settings.folds}. Make the two equal, or remove folds.json."
            )
        try:
            video, selection.files[record.key] = _prepare_annotated_video(record, frames_by_checksum)
            videos.append(video)
        except Rejected as rejected:
            selection.rejects.append(record.create_reject(rejected))
    samples_by_checksum = {sample.sha256: sample for sample in selection.records if sample.modality != "faces"}
    for indices in _group_duplicate_videos(videos).subsets():
        members = [videos[index] for index in indices]
        same_file_samples = [
            samples_by_checksum[video.checksum] for video in members if video.checksum in samples_by_checksum
        ]
        if same_file_samples:  # The same file is also a clip, or has been carried over.
            existing_sample = min(same_file_samples, key=lambda sample: sample.group)
            group_id = existing_sample.group
            split = existing_sample.split
            fold = existing_sample.fold
            record = next((video.input for video in members if video.input.fixed_split == "test"), None)
            if record and split != "test":
                raise AgelineError(
                    f"{record.source}: {record.origin} has the fixed split test, but the same file is in the split "
                    f"{split} as {existing_sample.source}: {existing_sample.origin}. Remove one of the two."
                )
        else:
            group_id = compute_group_id(set(), {video.checksum for video in members})
            assignments = (
                committed.get_assignment(video.input.key, video.checksum, bool(video.input.fixed_split))
                for video in members
            )
            fixed_splits = {video.input.fixed_split for video in members}
            split, fold = assign_split(group_id, split_settings, filter(None, assignments), fixed_splits)
            # A fold from the source's folds.json takes precedence.
            fold = min((video.input.label.fold[0] for video in members if video.input.label.fold), default=fold)
        leak = Rejected(Reason.LEAK, f"a copy of the video is in the split {split}")
        selection.rejects += [
            video.input.create_reject(leak) for video in members if video.input.fixed_split not in (None, split)
        ]
        selection.annotated += [
            AnnotatedSample(
                key=video.input.key,
                source=video.input.source,
                origin=video.input.origin,
                modality="summaries",
                shard="",
                split=split,
                split_basis="fixed" if video.input.fixed_split else "hash",
                fold=fold,
                group=group_id,
                sha256=video.checksum,
                fps=video.fps,
                frames=video.frame_count,
            )
            for video in members
            if video.input.fixed_split in (None, split)
        ]
    selection.annotated.sort(key=lambda sample: sample.key)


def _prepare_annotated_video(
    record: AnnotatedInput, frames_by_checksum: dict[str, SampledFrames | Rejected]
) -> tuple[_AcceptedVideo, dict[str, FileSlice | bytes]]:
    """Return the video and its shard members by suffix, or raise `Rejected`."""
    content = record.label.content
    annotation = record.label.annotation
    if not isinstance(content, FileSlice):
        files = {"features.npy": encode_npy(content), **annotation.get_shard_files()}
        return _AcceptedVideo(record, record.label.checksum, annotation.frame_count, None, None), {**files}
    sampled = frames_by_checksum[content.sha256]
    if isinstance(sampled, Rejected):
        raise sampled
    duration_s = record.label.duration_s or sampled.duration_s
    if abs(duration_s - sampled.duration_s) > DURATION_TOLERANCE_S + DURATION_TOLERANCE_FRACTION * duration_s:
        detail = f"video duration is {sampled.duration_s:.1f} s, but annotation duration is {duration_s:.1f} s"
        raise Rejected(Reason.BAD_LABEL, detail)
    # Upsample a coarse annotation, so that each sampled frame maps to a distinct annotated frame.
    repeat_count = math.ceil(2 * SAMPLING_FPS * duration_s / annotation.frame_count)
    if repeat_count > 1:
        bounds = None if annotation.bounds is None else repeat_count * annotation.bounds
        annotation = replace(annotation, scores=annotation.scores.repeat(repeat_count, axis=1), bounds=bounds)
    fps = annotation.frame_count / duration_s
    frame_indices = np.minimum(
        (np.arange(len(sampled.frames)) / SAMPLING_FPS * fps).round().astype(int), annotation.frame_count - 1
    )
    frame_files = {f"{index:05d}.jpg": frame for index, frame in enumerate(sampled.frames)}
    files = {**frame_files, **replace(annotation, picks=frame_indices).get_shard_files()}
    return _AcceptedVideo(record, content.sha256, annotation.frame_count, round(fps, 3), sampled.signature), files


def _group_duplicate_videos(videos: list[_AcceptedVideo]) -> DisjointSet:
    groups = DisjointSet(range(len(videos)))
    first_index_by_key = {}
    for index, video in enumerate(videos):
        for key in _iter_video_grouping_keys(video):
            groups.merge(first_index_by_key.setdefault(key, index), index)
    signatures = {index: video.signature for index, video in enumerate(videos) if video.signature is not None}
    if signatures:
        video_indices = list(signatures)
        pairs = find_similar_pairs(np.array(list(signatures.values())), DUPLICATE_VIDEO_COSINE)
        for first, second, _ in pairs.iter_pairs():
            groups.merge(video_indices[first], video_indices[second])
    return groups


def _iter_video_grouping_keys(video: _AcceptedVideo) -> Iterator[Hashable]:
    yield "content", video.checksum
    if title := video.input.label.title:
        yield "title", normalize_file_name(title).replace("_", " ")
