"""Detects and tracks every face in a user's video.

Unlike the track of a clip in the data set, a track here may be short, of low quality, or one of many.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise

import cv2
import numpy as np

from ...datasets.clips.motion import IDENTITY_MOTION, FaceView, estimate_face_motion, smooth_landmarks
from ...datasets.faces.backend import Face, FaceBackend, compute_box_overlap
from ...datasets.faces.geometry import estimate_face_box, transform_points
from ...datasets.video.decoder import DecodedFrame
from ...schemas.reasons import Rejected
from ...schemas.record import Hint
from ..inference import SAME_PERSON_COSINE

REDETECTION_INTERVAL_FRAMES = 3
MAX_MISSED_DETECTIONS = 5
MAX_LANDMARK_SHIFT_FRACTION = 0.2  # Of the face size, between the predicted and the detected landmarks.
DUPLICATE_FACE_OVERLAP = 0.5
INNER_FACE_REGION = np.s_[24:104, 24:88]  # In the pixels of a `FaceView`.

# Mean absolute differences of the motion-compensated face, in gray levels.
TRACK_BREAK_DIFFERENCE = 16  # Between consecutive frames. Above it, the track ends.
REDETECTION_DIFFERENCE = 6  # Between consecutive frames. Above it, the face is detected again at once.
DISSOLVE_DIFFERENCE = 8  # Between sorted pixel values, over many frames. From it on, the identity is checked.

# The schedule of full-frame detection.
LONG_DETECTION_INTERVAL_FRAMES = 25
SHORT_DETECTION_INTERVAL_FRAMES = 5
MAX_TRACKING_BUFFER_PIXELS = 2**27
THUMBNAIL_CUT_DIFFERENCE = 12  # In gray levels, between consecutive thumbnails.
NEW_FACE_BLOCK_DIFFERENCE = 35  # In gray levels, in any block of the thumbnail since the last detection.
THUMBNAIL_GRID_SIZE = 8  # Blocks per side.


@dataclass(eq=False)
class AgingTrack:
    """One face's motion in each frame from `start_frame` on, and its landmarks in the frames where it was detected."""

    start_frame: int
    motions: list[np.ndarray] = field(default_factory=list)
    detected_landmarks: dict[int, np.ndarray] = field(default_factory=dict)
    """Keyed by the frame's offset from `start_frame`."""
    frame_count: int = 1
    """Excludes the trailing frames in which detection failed."""

    def compute_landmarks(self) -> np.ndarray:
        """Return the smoothed landmarks of each of the `frame_count` frames."""
        detections = {
            offset: landmarks for offset, landmarks in self.detected_landmarks.items() if offset < self.frame_count
        }
        return smooth_landmarks(self.motions[: self.frame_count], detections)


FrameDetections = tuple[DecodedFrame, dict[AgingTrack, Face]]
TrackingBuffer = list[tuple[DecodedFrame, list[Face]]]
"""The frames since the last full-frame detection, each with its tracked faces."""


class SingleFaceTracker:
    """Extends the track of one face, frame by frame."""

    def __init__(self, frame_index: int, frame: DecodedFrame, face: Face, backend: FaceBackend) -> None:
        self.track = AgingTrack(frame_index, [IDENTITY_MOTION], {0: face.landmarks})
        self.face = face
        self.miss_count = 0
        self._backend = backend
        self._view = FaceView.from_landmarks(frame, face.landmarks)
        self._reference_view = self._view
        self._frames_since_detection = 0

    def track_frame(self, frame: DecodedFrame, tracked_faces: list[Face]) -> bool:
        """Extend the track to `frame`. Return False if the face is lost or overlaps one of `tracked_faces`.

        Optical flow predicts the face's position, and bridges up to MAX_MISSED_DETECTIONS failed detections.
        """
        motion = estimate_face_motion(self._view, FaceView.from_landmarks(frame, self.face.landmarks))
        predicted_landmarks = transform_points(motion, self.face.landmarks)
        face = Face(estimate_face_box(predicted_landmarks), predicted_landmarks, 0, "carried")
        view = FaceView.from_landmarks(frame, predicted_landmarks)
        difference = cv2.absdiff(view.grayscale, self._view.grayscale)[INNER_FACE_REGION].mean()
        if difference > TRACK_BREAK_DIFFERENCE or overlaps_any_face(face, tracked_faces):
            return False
        self._frames_since_detection += 1
        if (
            self._frames_since_detection >= REDETECTION_INTERVAL_FRAMES
            or self.miss_count
            or difference > REDETECTION_DIFFERENCE
        ):
            try:
                face = self._backend.find_labeled_face(frame, Hint(tuple(predicted_landmarks.ravel().tolist())))
                shift_px = np.linalg.norm(face.landmarks - predicted_landmarks, axis=1).mean()
                if shift_px > MAX_LANDMARK_SHIFT_FRACTION * face.size_px:
                    return False
                self.track.detected_landmarks[len(self.track.motions)] = face.landmarks
                view = FaceView.from_landmarks(frame, face.landmarks)
                self.miss_count = 0
                self._frames_since_detection = 0
            except Rejected:
                self.miss_count += 1
        self.track.motions.append(motion)
        self.face = face
        self._view = view
        if not self.miss_count:
            self.track.frame_count = len(self.track.motions)
        return self.miss_count <= MAX_MISSED_DETECTIONS

    def has_identity_changed(self) -> bool:
        """Return whether the face is a different person from the one at the last identity check.

        This detects dissolves, in which no frame differs much from the previous one.
        """
        views = (self._reference_view.pixels, self._view.pixels)
        sorted_pixels = (np.sort(view[INNER_FACE_REGION].reshape(-1, 3), axis=0) for view in views)
        if cv2.absdiff(*sorted_pixels).mean() < DISSOLVE_DIFFERENCE:
            return False
        reference_embedding, current_embedding = self._backend.compute_embeddings(np.stack(views))
        self._reference_view = self._view
        return bool(reference_embedding @ current_embedding < SAME_PERSON_COSINE)


def overlaps_any_face(face: Face, other_faces: list[Face]) -> bool:
    return any(compute_box_overlap(face.box_xyxy, other.box_xyxy) > DUPLICATE_FACE_OVERLAP for other in other_faces)


def track_all_faces(frames: Iterator[DecodedFrame], backend: FaceBackend) -> Iterator[list[FrameDetections]]:
    """Yield, for each of `frames`, the results of the full-frame detections that it triggered, if any.

    A track keeps growing after it is yielded, until its face is lost. Detection runs at a cut, when a face is lost,
    and on the last frame. Otherwise it runs every LONG_DETECTION_INTERVAL_FRAMES, or every
    SHORT_DETECTION_INTERVAL_FRAMES if no face is tracked or a part of the image has changed.
    """
    trackers: list[SingleFaceTracker] = []
    buffer: TrackingBuffer = []
    thumbnail = None
    last_detection_thumbnail = None
    for frame_index, (frame, next_frame) in enumerate(pairwise(chain(frames, [None]))):
        assert frame
        previous_thumbnail = thumbnail
        thumbnail = _create_tracking_thumbnail(frame)
        tracked_faces = []
        previous_tracker_count = len(trackers)
        for tracker in trackers.copy():
            if tracker.track_frame(frame, tracked_faces):
                tracked_faces.append(tracker.face)
            else:
                trackers.remove(tracker)
        buffer.append((frame, tracked_faces))
        is_cut = (
            previous_thumbnail is None or cv2.absdiff(previous_thumbnail, thumbnail).mean() > THUMBNAIL_CUT_DIFFERENCE
        )
        is_static = (
            trackers
            and last_detection_thumbnail is not None
            and _compute_max_block_difference(last_detection_thumbnail, thumbnail, frame, tracked_faces)
            < NEW_FACE_BLOCK_DIFFERENCE
        )
        interval_frames = min(
            LONG_DETECTION_INTERVAL_FRAMES if is_static else SHORT_DETECTION_INTERVAL_FRAMES,
            MAX_TRACKING_BUFFER_PIXELS / (frame.width * frame.height),
        )
        if not (is_cut or len(buffer) >= interval_frames or len(trackers) < previous_tracker_count or not next_frame):
            yield []
            continue
        ended_trackers = [tracker for tracker in trackers if not tracker.miss_count and tracker.has_identity_changed()]
        for tracker in ended_trackers:
            trackers.remove(tracker)
            tracker.track.frame_count = len(tracker.track.motions) - 1
            # Assign in place, because `buffer` holds the same list.
            tracked_faces[:] = [face for face in tracked_faces if face is not tracker.face]
        new_trackers, earlier_detections = _detect_new_faces(frame_index, buffer, backend)
        trackers = trackers + new_trackers
        buffer = []
        last_detection_thumbnail = thumbnail
        faces_by_track = {tracker.track: tracker.face for tracker in trackers if not tracker.miss_count}
        yield [(frame, faces_by_track), *earlier_detections]


def _detect_new_faces(
    frame_index: int, buffer: TrackingBuffer, backend: FaceBackend
) -> tuple[list[SingleFaceTracker], list[FrameDetections]]:
    """Return trackers for the untracked faces in the last frame of `buffer`, and the detections in earlier frames.

    Detection also runs on each earlier frame at which the backward tracking of a new face fails.
    """
    frame, tracked_faces = buffer[-1]
    new_trackers = []
    for face in backend.find_all_faces(frame, Hint()):
        if not overlaps_any_face(face, tracked_faces):
            new_trackers.append(_track_face_backward(frame_index, face, buffer, backend))
    earlier_detections = []
    track_lengths = {tracker.track.frame_count for tracker in new_trackers if tracker.track.frame_count < len(buffer)}
    for length in sorted(track_lengths):
        earlier_trackers, nested_detections = _detect_new_faces(frame_index - length, buffer[:-length], backend)
        faces_by_track = {tracker.track: tracker.face for tracker in earlier_trackers}
        earlier_detections += [(buffer[-length - 1][0], faces_by_track), *nested_detections]
    return new_trackers, earlier_detections


def _track_face_backward(
    frame_index: int, face: Face, buffer: TrackingBuffer, backend: FaceBackend
) -> SingleFaceTracker:
    """Track `face` backward through `buffer`, and return a forward tracker that starts with the reversed track."""
    last_frame = buffer[-1][0]
    backward_tracker = SingleFaceTracker(frame_index, last_frame, face, backend)
    faces = [face]
    for frame, tracked_faces in reversed(buffer[:-1]):
        if not backward_tracker.track_frame(frame, tracked_faces):
            break
        faces.append(backward_tracker.face)
    backward_track = backward_tracker.track
    step_count = backward_track.frame_count - 1
    forward_tracker = SingleFaceTracker(frame_index, last_frame, face, backend)
    motions = [cv2.invertAffineTransform(motion) for motion in backward_track.motions[step_count:0:-1]]
    forward_tracker.track = AgingTrack(
        frame_index - step_count,
        [IDENTITY_MOTION, *motions],
        {step_count - offset: landmarks for offset, landmarks in backward_track.detected_landmarks.items()},
        step_count + 1,
    )
    for (_, tracked_faces), frame_face in zip(reversed(buffer), faces[: step_count + 1], strict=False):
        tracked_faces.append(frame_face)
    return forward_tracker


def _compute_max_block_difference(
    previous_thumbnail: np.ndarray, thumbnail: np.ndarray, frame: DecodedFrame, faces: list[Face]
) -> float:
    """Return the largest mean difference in any block of the thumbnails, ignoring blocks on or next to `faces`."""
    differences = cv2.absdiff(previous_thumbnail, thumbnail)
    grid_shape = (THUMBNAIL_GRID_SIZE, THUMBNAIL_GRID_SIZE)
    block_differences = cv2.resize(differences, grid_shape, interpolation=cv2.INTER_AREA).mean(axis=2)
    for face in faces:
        grid_box = face.box_xyxy / ((frame.width, frame.height) * 2) * THUMBNAIL_GRID_SIZE
        left, top, right, bottom = grid_box.clip(0).astype(int)
        block_differences[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = 0
    return float(block_differences.max())


def _create_tracking_thumbnail(frame: DecodedFrame) -> np.ndarray:
    return cv2.resize(frame.get_pixels(), (32, 32), interpolation=cv2.INTER_NEAREST)
