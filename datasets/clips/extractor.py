"""Extracts face clips from videos into the clip cache.

A first pass tracks the face and selects a segment of consecutive frames. A second pass crops that segment's frames.
"""

import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...schemas.build_settings import CleanSettings, ClipSettings
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import FaceMeasurements, Hint
from ..cache import CacheName, Metadata, PackedCache, PackWriter, create_entry_id, open_cache_directory, write_pack
from ..faces.aligner import (
    CROP_CACHE_VERSION,
    CROP_LIBRARIES,
    AlignedFace,
    PhotoAligner,
    compute_alignment_job_id,
    decode_face,
    encode_face,
)
from ..faces.backend import Face, FaceBackend, load_backend
from ..faces.crop import crop_face
from ..faces.geometry import compute_crop_transform, estimate_face_box
from ..faces.quality import measure_face
from ..file_io import FileSlice
from ..hashing import hash_bytes
from ..video.decoder import DecodedFrame, DownscaledFrame, read_frames
from .motion import smooth_landmarks
from .tracking import FaceTracker, SegmentSelector, TrackSegment

# Increment after any change to video decoding, tracking or clip selection that alters a result.
CLIP_CACHE_VERSION = 1
MAX_CACHED_FRAME_PIXELS = 2**27
READ_AHEAD_FRAMES = 16  # Cut detection confirms a segment only some frames after its end.
MAX_FAILED_SEGMENTS = 100

IDENTITY_CHECK_INTERVAL_FRAMES = 25
# Within one shot of one speaker, the minimum cosine between frames is from 0.6 to 0.85. For two people it is below 0.3.
MIN_CLIP_IDENTITY_COSINE = 0.4
STILL_IMAGE_COSINE = 0.95

# A repeated image differs from frame to frame only by compression noise.
MAX_STILL_MOTION = 0.02  # A fraction of the face size.
MAX_STILL_DIFFERENCE = 3  # In gray levels.


class EncodedClip(NamedTuple):
    measurements: FaceMeasurements
    embedding: np.ndarray
    start_s: float
    fps: float
    timeline: bytes
    jpegs: list[bytes]


@dataclass(frozen=True)
class AlignedClip(AlignedFace):
    """A cached clip. Its `measurements` and `crop` are those of the middle frame."""

    start_s: float
    fps: float
    timeline: FileSlice
    frames: list[FileSlice]
    references: tuple[tuple[AlignedFace, dict[str, Any]], ...] = ()
    """Each reference photo, with its metadata."""

    modality = "clips"

    def get_shard_files(self) -> dict[str, FileSlice | bytes]:
        reference_records = [metadata | vars(photo.measurements) for photo, metadata in self.references]
        return {
            **{f"{index:04d}.jpg": frame for index, frame in enumerate(self.frames)},
            "frames.json": self.timeline,
            **{f"reference{index}.jpg": photo.crop for index, (photo, _) in enumerate(self.references)},
            "references.json": encode_references(reference_records),
        }

    def get_manifest_columns(self) -> dict[str, Any]:
        return super().get_manifest_columns() | {"start_s": self.start_s, "fps": self.fps, "frames": len(self.frames)}

    def list_comparison_crops(self) -> list[FileSlice]:
        return [self.frames[0], self.crop, self.frames[-1]]

    def list_reference_embeddings(self) -> list[np.ndarray]:
        return [photo.embedding for photo, _ in self.references]


@dataclass(frozen=True)
class ClipJob:
    video: FileSlice
    start_s: float = 0
    end_s: float = math.inf
    hint: Hint = Hint()
    reference_embeddings: tuple[np.ndarray, ...] = ()
    """If not empty, the clip's face must match at least one of these."""
    require_motion: bool = False

    @property
    def id(self) -> str:
        """The id of the job's cache entry."""
        reference_hashes = [hash_bytes(embedding.tobytes()) for embedding in self.reference_embeddings]
        section_s = float(self.start_s), float(self.end_s)
        alignment_job_id = compute_alignment_job_id(self.video, self.hint)
        return create_entry_id(self.video, alignment_job_id, section_s, reference_hashes, self.require_motion)


class FrameCache:
    """Keeps the most recent downscaled frames, if they fit in memory, so that a segment need not be decoded twice."""

    def __init__(self, video: FileSlice, segment_length: int) -> None:
        self._video = video
        self._segment_length = segment_length
        self._cached_frames: deque[DownscaledFrame] = deque(maxlen=segment_length + READ_AHEAD_FRAMES)

    def add_frame(self, frame: DecodedFrame) -> None:
        if (self._segment_length + READ_AHEAD_FRAMES) * frame.downscaled.rgb[..., 0].size <= MAX_CACHED_FRAME_PIXELS:
            self._cached_frames.append(frame.downscaled)
        else:
            self._cached_frames.clear()

    def read_segment(self, start_s: float, scale: float) -> Iterator[DecodedFrame | DownscaledFrame]:
        """Return the segment's frames from `start_s`. Decode them again unless all are cached at `scale` or above."""
        frames = [frame for frame in self._cached_frames if frame.time_s >= start_s][: self._segment_length]
        if len(frames) == self._segment_length and frames[0].time_s == start_s and min(scale, 1) <= frames[0].max_scale:
            return iter(frames)
        return islice(read_frames(self._video, start_s), self._segment_length)


@dataclass(frozen=True)
class ClipExtractor:
    aligner: PhotoAligner
    settings: ClipSettings
    clean_settings: CleanSettings

    def open_cache(self) -> PackedCache[list[AlignedClip]]:
        quality_settings = self.clean_settings.model_dump(exclude={"remove_duplicates"})
        settings = self.aligner.get_cache_settings(), self.settings.model_dump(), quality_settings
        version = CROP_CACHE_VERSION, CLIP_CACHE_VERSION
        libraries = (*CROP_LIBRARIES, "av", "scipy")
        directory = open_cache_directory(self.aligner.cache_directory, CacheName.CLIPS, settings, version, libraries)
        return PackedCache(directory, decode_clips)

    def extract_batch(self, jobs: list[ClipJob], directory: Path) -> None:
        """Extract the clips of `jobs`, and write each video's outcome to a pack in `directory`."""
        backend = load_backend(self.aligner.settings, self.aligner.cache_directory, self.aligner.device)
        for job in jobs:
            with write_pack(directory, [job.id]) as pack:
                try:
                    write_clips(pack, job.id, self._extract_clips(job, backend))
                except Rejected as rejected:
                    pack.add_rejection(job.id, rejected)
                job.video.verify_checksum()

    def _extract_clips(self, job: ClipJob, backend: FaceBackend) -> list[EncodedClip]:
        def is_target_person(view: np.ndarray) -> bool:
            if not job.reference_embeddings:
                return True
            return self._matches_references(backend.compute_embeddings(view[None])[0], job, backend)

        frame_cache = FrameCache(job.video, self.settings.frames)
        frames = read_frames(job.video, job.start_s, job.end_s)
        tracker = FaceTracker(frames, backend, self.clean_settings, is_target_person, frame_cache.add_frame)
        selector = SegmentSelector(self.settings, tracker.interruption_counts)
        clips = []
        rejections = []
        for segment in selector.iter_best_segments(tracker.iter_tracks(self.settings.frames, job.hint)):
            try:
                clips.append(self._crop_segment(segment, frame_cache, job, backend))
            except Rejected as rejected:
                rejections.append(rejected.copy())
            if len(clips) == self.settings.per_video or len(rejections) == MAX_FAILED_SEGMENTS:
                break
        if clips:
            return sorted(clips, key=lambda clip: clip.start_s)
        raise rejections[0] if rejections else self._create_no_clip_error(job, tracker, selector.max_segment_length)

    def _crop_segment(
        self, segment: TrackSegment, frame_cache: FrameCache, job: ClipJob, backend: FaceBackend
    ) -> EncodedClip:
        crop_settings = self.aligner.crop_settings
        detections = {index: frame.face for index, frame in enumerate(segment) if frame.face}
        detected_landmarks = {index: face.landmarks for index, face in detections.items()}
        landmarks = smooth_landmarks([frame.motion for frame in segment], detected_landmarks).round(2)
        times_s = [frame.time_s for frame in segment]
        start_s = times_s[0]
        min_score = min(face.score for face in detections.values())
        identity_check_count = math.ceil(len(segment) / IDENTITY_CHECK_INTERVAL_FRAMES) + 1
        identity_check_indices = set(np.linspace(0, len(segment) - 1, identity_check_count).round().astype(int))
        max_scale = max(np.hypot(*compute_crop_transform(points, crop_settings)[0, :2]) for points in landmarks)

        jpegs = []
        transforms = []
        views = []
        decoded_times_s = []
        measurements = None
        for index, frame in enumerate(frame_cache.read_segment(start_s, max_scale)):
            face = Face(estimate_face_box(landmarks[index]), landmarks[index], min_score, "followed")
            crop = crop_face(frame, face, crop_settings)
            jpegs.append(crop.jpeg)
            transforms.append(crop.transform.ravel().round(6).tolist())
            decoded_times_s.append(frame.time_s)
            if index in identity_check_indices:
                views.append(crop.view)
            if index == len(segment) // 2:
                measurements = measure_face(frame, face, crop.transform, crop.view, crop_settings)
        if decoded_times_s != times_s or measurements is None:
            raise Rejected(
                Reason.UNREADABLE, f"the segment at {start_s:.1f} s has different timestamps when it is decoded again"
            )

        embeddings = backend.compute_embeddings(np.stack(views))
        if _is_repeated_image(views, embeddings, landmarks, measurements.face_px):
            raise Rejected(Reason.STILL_PICTURE, f"the segment at {start_s:.1f} s repeats one image")
        embedding = self._verify_identity(embeddings, job, backend, start_s)
        timeline = {"times_s": times_s, "transforms": transforms, "landmarks_xy": landmarks.reshape(-1, 10).tolist()}
        timeline_json = json.dumps(timeline, separators=(",", ":")).encode()
        fps = round((len(segment) - 1) / (times_s[-1] - start_s), 3)
        return EncodedClip(measurements, embedding, start_s, fps, timeline_json, jpegs)

    def _verify_identity(
        self, embeddings: np.ndarray, job: ClipJob, backend: FaceBackend, start_s: float
    ) -> np.ndarray:
        """Return the normalized mean of a segment's `embeddings`.

        Raise `Rejected` if the identity changes, the face is static although `job` requires motion, or the face
        matches no reference photo.
        """
        mean_embedding = embeddings.mean(axis=0) / np.linalg.norm(embeddings.mean(axis=0))
        min_cosine = (embeddings @ embeddings.T).min()
        if backend.recognizes_identity and min_cosine < MIN_CLIP_IDENTITY_COSINE:
            raise Rejected(Reason.SCENE_CUT, f"the face's identity changes within the segment at {start_s:.1f} s")
        if job.require_motion and min_cosine > STILL_IMAGE_COSINE:
            raise Rejected(Reason.STILL_PICTURE, f"the face is static throughout the segment at {start_s:.1f} s")
        if not self._matches_references(mean_embedding, job, backend):
            raise Rejected(
                Reason.WRONG_PERSON,
                f"the face in the segment at {start_s:.1f} s matches no reference photo at "
                f"clips.min_reference_cosine={self.settings.min_reference_cosine:g}",
            )
        return mean_embedding

    def _matches_references(self, embedding: np.ndarray, job: ClipJob, backend: FaceBackend) -> bool:
        if not backend.recognizes_identity:
            return True
        cosines = [float(embedding @ reference) for reference in job.reference_embeddings]
        return not cosines or max(cosines) >= self.settings.min_reference_cosine

    def _create_no_clip_error(self, job: ClipJob, tracker: FaceTracker, max_segment_length: int) -> Rejected:
        is_whole_video = (job.start_s, job.end_s) == (0, math.inf)
        if not tracker.frames_read and is_whole_video:
            return Rejected(Reason.UNREADABLE, "no frame can be decoded")
        interruptions = (+tracker.interruption_counts).most_common()  # Unary plus drops the zero counts.
        if tracker.frames_read < self.settings.frames or not interruptions:
            end_description = "its end" if job.end_s == math.inf else f"{job.end_s:g} s"
            section_description = "" if is_whole_video else f" from {job.start_s:g} s to {end_description}"
            return Rejected(
                Reason.TOO_SHORT,
                f"the video has {tracker.frames_read} frames{section_description}, "
                f"but clips.frames is {self.settings.frames}",
            )
        reasons = [reason for reason, _ in interruptions]
        return Rejected(
            reasons[0],
            f"longest face track has {max_segment_length} frames, but clips.frames is {self.settings.frames}; "
            f"interrupted by {', '.join(reasons)}",
        )


def encode_references(references: list[dict[str, Any]]) -> bytes:
    """Return the content of a clip's `references.json` shard member."""
    return json.dumps(references, sort_keys=True, separators=(",", ":")).encode()


def write_clips(pack: PackWriter, entry_id: str, clips: list[EncodedClip]) -> None:
    """Add one video's clips to `pack`. The parts are each clip's timeline, followed by its frames."""
    clip_metadata = [
        encode_face(clip.measurements, clip.embedding)
        | {"start_s": clip.start_s, "fps": clip.fps, "frames": len(clip.jpegs)}
        for clip in clips
    ]
    parts = [pack.write_part(data) for clip in clips for data in (clip.timeline, *clip.jpegs)]
    pack.add_entry(entry_id, {"clips": clip_metadata}, parts)


def decode_clips(metadata: Metadata, parts: list[FileSlice]) -> list[AlignedClip]:
    """Return the clips of a cache entry that `write_clips` wrote."""
    clips = []
    remaining_parts = iter(parts)
    for clip_metadata in metadata["clips"]:
        timeline, *frames = islice(remaining_parts, 1 + clip_metadata["frames"])
        face = decode_face(clip_metadata, [frames[len(frames) // 2]])
        start_s = clip_metadata["start_s"]
        fps = clip_metadata["fps"]
        clips.append(AlignedClip(face.measurements, face.crop, face.embedding, start_s, fps, timeline, frames))
    return clips


def _is_repeated_image(views: list[np.ndarray], embeddings: np.ndarray, landmarks: np.ndarray, face_px: float) -> bool:
    if np.ptp(landmarks.mean(axis=1), axis=0).max() > MAX_STILL_MOTION * face_px:
        return False
    max_difference = max(cv2.absdiff(view, views[0]).mean() for view in views)
    return bool(max_difference < MAX_STILL_DIFFERENCE or (embeddings @ embeddings.T).min() > STILL_IMAGE_COSINE)
