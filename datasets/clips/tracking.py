"""Tracks one face through a video, splits the tracks at edits, and selects the segments that become clips.

Edits are hard cuts, jump cuts that leave the face in place, dissolves and fades.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise, repeat
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from ...schemas.build_settings import CleanSettings, ClipSettings
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint
from ..faces.backend import Face, FaceBackend, compute_box_overlap
from ..faces.geometry import LANDMARK_TEMPLATE, estimate_similarity_transform, transform_points
from ..faces.quality import find_threshold_violation, measure_luminance, measure_sharpness, measure_truncation
from ..video.decoder import DecodedFrame
from .motion import IDENTITY_MOTION, FaceView, estimate_face_motion

# Differences and noise levels are mean absolute differences between 16 px thumbnails, in gray levels.
HARD_CUT_DIFFERENCE = 30
# Motion raises the differences of several consecutive frames, but a jump cut raises only one.
JUMP_RADIUS_FRAMES = 2
JUMP_DIFFERENCE_RATIO = 2.3
INTER_FRAME_NOISE = 0.7
KEY_FRAME_NOISE = 2.0  # A key frame replaces the compression noise of the whole image.
FADE_RADIUS_FRAMES = 6
MIN_FADE_DIFFERENCE = 8
HEAD_REGION_SCALE = 1.6  # A multiple of the face size.

DETECTION_INTERVAL_FRAMES = 3  # The detector sees every event that lasts at least this long.
# Between tracks, frames are buffered and only the last is searched. If it has a face, a binary search follows.
MAX_PENDING_FRAMES = 50
MAX_PENDING_PIXELS = 2**27
MIN_TRACK_OVERLAP = 0.5

# A face that meets all of these targets has the maximum quality score of 1.
GOOD_DETECTION_SCORE = 0.7
GOOD_FACE_PX = 96
GOOD_FRAME_FRACTION = 0.25  # Of the frame's short side. It replaces GOOD_FACE_PX where it is smaller.
GOOD_SHARPNESS = 0.15
GOOD_NOSE_OFFSET_PX = 10  # The horizontal offset in the standard view, which is a measure of yaw.

GOOD_SEGMENT_QUALITY = 0.98  # A segment with this mean quality score is selected without reading further.


class FrameDifference(NamedTuple):
    magnitude: float
    """The difference from the previous frame: of the whole image or of the head region, whichever is larger."""
    noise: float
    sorted_intensities: np.ndarray
    """The thumbnail's values, sorted per channel so that they are insensitive to motion."""

    @classmethod
    def from_frames(cls, previous_frame: DecodedFrame, frame: DecodedFrame, face: Face) -> FrameDifference:
        previous_pixels = previous_frame.downscaled.rgb
        pixels = frame.downscaled.rgb
        scale = frame.downscaled.max_scale
        center = scale * (face.box_xyxy[:2] + face.box_xyxy[2:]) / 2
        radius = scale * HEAD_REGION_SCALE * face.size_px / 2
        left, top = (center - radius).clip(0, (pixels.shape[1] - 1, pixels.shape[0] - 1)).astype(int)
        right = max(left + 1, int(center[0] + radius))
        bottom = max(top + 1, int(center[1] + radius))
        head_region = np.s_[top:bottom, left:right]
        thumbnail = _create_frame_thumbnail(pixels)
        frame_difference = _compute_mean_abs_difference(_create_frame_thumbnail(previous_pixels), thumbnail)
        head_difference = _compute_mean_abs_difference(
            _create_frame_thumbnail(previous_pixels[head_region]), _create_frame_thumbnail(pixels[head_region])
        )
        noise = KEY_FRAME_NOISE if frame.is_key_frame else INTER_FRAME_NOISE
        sorted_intensities = np.sort(thumbnail.reshape(-1, 3), axis=0, kind="stable")
        return cls(max(frame_difference, head_difference), noise, sorted_intensities)


class _HasFrameDifference(Protocol):
    difference: FrameDifference


@dataclass
class TrackedFrame:
    """The tracking results for one frame, without its pixels."""

    time_s: float
    motion: np.ndarray
    difference: FrameDifference
    quality_score: float
    """From 0 to 1."""
    face: Face | None = None
    """Set only for the frames on which the detector ran."""


TrackSegment = list[TrackedFrame]


class FaceTracker:
    """Splits `frames` into tracks: consecutive frames with a single face that passes the quality rules.

    `is_target_person` returns whether a standard view shows the expected person. `on_frame` is called with each frame
    of a track.
    """

    def __init__(
        self,
        frames: Iterator[DecodedFrame],
        backend: FaceBackend,
        clean_settings: CleanSettings,
        is_target_person: Callable[[np.ndarray], bool],
        on_frame: Callable[[DecodedFrame], None],
    ) -> None:
        self._frames = frames
        self._backend = backend
        self._clean_settings = clean_settings
        self._is_target_person = is_target_person
        self._pending_frames: deque[DecodedFrame] = deque()
        self._on_frame = on_frame
        self.frames_read = 0
        self.interruption_counts: Counter[Reason] = Counter()
        """The approximate number of frames that were unusable for each reason."""

    def iter_tracks(self, min_length: int, hint: Hint) -> Iterator[Iterator[TrackedFrame]]:
        """Yield the tracks. None of at least `min_length` frames is missed or truncated.

        `hint` applies to the first frame only.
        """
        should_check_first_frame = True
        while self._fill_buffer(1):
            track_start = self._detect_track_start(self._pending_frames[0], hint) if should_check_first_frame else None
            if not isinstance(track_start, tuple):
                pixel_count = self._pending_frames[0].width * self._pending_frames[0].height
                self._fill_buffer(min(min_length, MAX_PENDING_FRAMES, MAX_PENDING_PIXELS // pixel_count))
                track_start = self._skip_to_track_start()
                should_check_first_frame = track_start is not None
            if track_start is not None:
                yield self._track_face(*track_start)
            hint = Hint()

    def _skip_to_track_start(self) -> tuple[Face, float] | None:
        """Drop the pending frames before the first usable one, and return its face and quality score.

        If the last pending frame is unusable, drop all of them and return None.
        """
        frames = list(self._pending_frames)

        @cache
        def detect_at_index(index: int) -> tuple[Face, float] | Reason:
            return self._detect_track_start(frames[index], Hint())

        def is_usable(index: int) -> bool:
            return isinstance(detect_at_index(index), tuple)

        skip_count = len(frames)
        if is_usable(len(frames) - 1):
            skip_count = bisect_left(range(len(frames)), True, key=is_usable)
        if skip_count:
            reason = detect_at_index(skip_count - 1)
            if isinstance(reason, Reason):
                self.interruption_counts[reason] += skip_count
        for _ in range(skip_count):
            self._pending_frames.popleft()
        if not self._pending_frames:
            return None
        track_start = detect_at_index(skip_count)
        return track_start if isinstance(track_start, tuple) else None

    def _detect_track_start(self, frame: DecodedFrame, hint: Hint) -> tuple[Face, float] | Reason:
        """Return the face in `frame` and its quality score, or the reason why no track can start there."""
        try:
            face = self._backend.find_labeled_face(frame, hint)
            view = FaceView.from_landmarks(frame, face.landmarks)
            quality_score = self._compute_quality_score(frame, face, view)
        except Rejected as rejected:
            return rejected.reason
        return (face, quality_score) if self._is_target_person(view.pixels) else Reason.WRONG_PERSON

    def _track_face(self, face: Face, quality_score: float) -> Iterator[TrackedFrame]:
        """Yield the track that starts with `face` in the first pending frame."""
        confirmed_frame = self._pending_frames.popleft()
        self._on_frame(confirmed_frame)
        confirmed_view = FaceView.from_landmarks(confirmed_frame, face.landmarks)
        stride = DETECTION_INTERVAL_FRAMES
        difference = FrameDifference.from_frames(confirmed_frame, confirmed_frame, face)
        yield TrackedFrame(confirmed_frame.time_s, IDENTITY_MOTION, difference, quality_score, face)
        while self._fill_buffer(stride):
            tracked_frames = []
            frame = confirmed_frame
            view = confirmed_view
            expected_face = face
            try:
                for index in range(min(stride, len(self._pending_frames))):
                    previous_frame = frame
                    previous_view = view
                    frame = self._pending_frames[index]
                    if not frame.is_contiguous:
                        raise Rejected(Reason.SCENE_CUT, "frames are missing")
                    view = FaceView.from_landmarks(frame, expected_face.landmarks)
                    motion = estimate_face_motion(previous_view, view)
                    difference = FrameDifference.from_frames(previous_frame, frame, expected_face)
                    expected_face = _apply_face_motion(expected_face, motion)
                    tracked_frames.append(TrackedFrame(frame.time_s, motion, difference, quality_score))
                detected_face = self._backend.track_face(frame, expected_face)
                if compute_box_overlap(detected_face.box_xyxy, expected_face.box_xyxy) < MIN_TRACK_OVERLAP:
                    raise Rejected(Reason.SCENE_CUT, "the detected face is not at the tracked position")
                quality_score = self._compute_quality_score(frame, detected_face, view)
            except Rejected as rejected:
                if stride == 1:
                    self.interruption_counts[rejected.reason] += 1
                    return
                stride = 1  # Retry frame by frame, to find the exact end of the track.
                continue
            confirmed_frame = frame
            confirmed_view = view
            face = detected_face
            tracked_frames[-1].face = detected_face
            for tracked_frame in tracked_frames:
                self._on_frame(self._pending_frames.popleft())
                yield tracked_frame

    def _compute_quality_score(self, frame: DecodedFrame, face: Face, view: FaceView) -> float:
        """Return a score from 0 to 1. Raise `Rejected` if `face` violates a quality rule."""
        sharpness = measure_sharpness(view.pixels)
        luminance = measure_luminance(view.pixels)
        violation = find_threshold_violation(
            face.size_px, measure_truncation(frame, face), sharpness, luminance, self._clean_settings
        )
        if violation:
            raise violation
        frame_to_view = estimate_similarity_transform(face.landmarks, LANDMARK_TEMPLATE)
        nose_offset_px = abs(transform_points(frame_to_view, face.landmarks[2])[0] - LANDMARK_TEMPLATE[2, 0])
        size_ratio = face.size_px / min(GOOD_FACE_PX, GOOD_FRAME_FRACTION * min(frame.width, frame.height))
        return min(
            1,
            face.score / GOOD_DETECTION_SCORE,
            size_ratio,
            sharpness / GOOD_SHARPNESS,
            GOOD_NOSE_OFFSET_PX / max(nose_offset_px, 1),
        )

    def _fill_buffer(self, frame_count: int) -> bool:
        """Read until `frame_count` frames are pending or the video ends. Return whether any frame is pending."""
        while len(self._pending_frames) < frame_count and (frame := next(self._frames, None)):
            self._pending_frames.append(frame)
            self.frames_read += 1
        return bool(self._pending_frames)


class SegmentSelector:
    """Selects segments of `settings.frames` frames from tracks, and counts scene cuts in `interruption_counts`."""

    def __init__(self, settings: ClipSettings, interruption_counts: Counter[Reason]) -> None:
        self._segment_length = settings.frames
        self._is_single_clip = settings.per_video == 1
        self._interruption_counts = interruption_counts
        self._fallback_segments: list[tuple[float, TrackSegment]] = []
        self.max_segment_length = 0

    def iter_best_segments(self, tracks: Iterator[Iterator[TrackedFrame]]) -> Iterator[TrackSegment]:
        """Yield each segment of GOOD_SEGMENT_QUALITY as soon as it is complete, so that the caller can stop reading.

        The other segments follow at the end of the video, best first.
        """
        for track in tracks:
            shot: TrackSegment = []
            quality_sum = 0.0  # Over the last `_segment_length` frames of `shot`.
            for frame, is_cut in detect_cuts(track):
                if is_cut and shot:
                    self._interruption_counts[Reason.SCENE_CUT] += len(shot) > 1
                    self._add_fallback_segments(shot)
                    shot = []
                    quality_sum = 0.0
                shot.append(frame)
                dropped_score = shot[-self._segment_length - 1].quality_score if len(shot) > self._segment_length else 0
                quality_sum += frame.quality_score - dropped_score
                if len(shot) >= self._segment_length and quality_sum >= GOOD_SEGMENT_QUALITY * self._segment_length:
                    self._add_fallback_segments(shot[: -self._segment_length])
                    self.max_segment_length = self._segment_length
                    yield shot[-self._segment_length :]
                    shot = []
                    quality_sum = 0.0
            self._add_fallback_segments(shot)
        yield from (segment for _, segment in sorted(self._fallback_segments, key=lambda pair: -pair[0]))

    def _add_fallback_segments(self, shot: TrackSegment) -> None:
        self.max_segment_length = max(self.max_segment_length, min(len(shot), self._segment_length))
        if len(shot) >= self._segment_length:
            cumulative_scores = np.cumsum([0, *(frame.quality_score for frame in shot)])
            quality_sums = cumulative_scores[self._segment_length :] - cumulative_scores[: -self._segment_length]
            # Segments are adjacent and do not overlap. For a single clip, they are offset to include the best window.
            offset = int(quality_sums.argmax()) % self._segment_length if self._is_single_clip else 0
            for start in range(offset, len(quality_sums), self._segment_length):
                self._fallback_segments.append((quality_sums[start], shot[start : start + self._segment_length]))


def detect_cuts[T: _HasFrameDifference](track: Iterator[T]) -> Iterator[tuple[T, bool]]:
    """Yield each frame of `track`, and whether there is an edit between it and the previous frame."""
    window_length = 2 * FADE_RADIUS_FRAMES + 1
    window: deque[T | None] = deque(repeat(None, window_length), window_length)
    for newest_frame in chain(track, repeat(None, FADE_RADIUS_FRAMES)):
        window.append(newest_frame)
        center_frame = window[FADE_RADIUS_FRAMES]
        if not center_frame:
            continue
        neighbors = (
            window[FADE_RADIUS_FRAMES + offset]
            for offset in range(-JUMP_RADIUS_FRAMES, JUMP_RADIUS_FRAMES + 1)
            if offset
        )
        neighbor_magnitude = max((frame.difference.magnitude for frame in neighbors if frame), default=0)
        is_cut = _is_jump_cut(center_frame.difference, neighbor_magnitude) or _is_fade(
            [frame.difference.sorted_intensities for frame in window if frame]
        )
        yield center_frame, is_cut


def _is_jump_cut(difference: FrameDifference, neighbor_magnitude: float) -> bool:
    threshold = JUMP_DIFFERENCE_RATIO * (neighbor_magnitude + difference.noise)
    return difference.magnitude > HARD_CUT_DIFFERENCE or difference.magnitude + difference.noise > threshold


def _is_fade(intensities: list[np.ndarray]) -> bool:
    """Return whether the frames' sorted `intensities` change substantially, with no step of half the total or more."""
    total_difference = _compute_mean_abs_difference(intensities[0], intensities[-1])
    step_differences = (_compute_mean_abs_difference(*pair) for pair in pairwise(intensities))
    return total_difference > MIN_FADE_DIFFERENCE and max(step_differences) < total_difference / 2


def _create_frame_thumbnail(pixels: np.ndarray) -> np.ndarray:
    subsampled_pixels = cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_NEAREST)
    return cv2.resize(subsampled_pixels, (16, 16), interpolation=cv2.INTER_AREA)


def _compute_mean_abs_difference(a: np.ndarray, b: np.ndarray) -> float:
    return cv2.norm(a, b, cv2.NORM_L1) / a.size


def _apply_face_motion(face: Face, motion: np.ndarray) -> Face:
    """Return `face` with its landmarks transformed by `motion`, and its box shifted as far as the nose."""
    landmarks = transform_points(motion, face.landmarks)
    shift_x, shift_y = (landmarks[2] - face.landmarks[2]).tolist()
    return replace(face, box_xyxy=face.box_xyxy + np.array([shift_x, shift_y, shift_x, shift_y]), landmarks=landmarks)
