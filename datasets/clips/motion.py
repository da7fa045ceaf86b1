"""Estimates a face's motion between frames, and uses it to smooth the detected landmarks.

Detections jitter but do not drift, and optical flow drifts but hardly jitters. Combining them removes both errors.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from ..faces.geometry import (
    LANDMARK_TEMPLATE,
    STANDARD_VIEW_PX,
    estimate_similarity_transform,
    transform_points,
    warp_image,
)
from ..image import ImageSource

# These points of the standard view cover the brows, eyes, nose and cheeks, which move rigidly with the head.
FLOW_GRID_POINTS = np.array([(x, y) for x in (34, 49, 63, 78) for y in (38, 52, 66, 80)], np.float32)
FLOW_INLIER_COUNT = 12
MAX_LINEAR_MOTION = 0.25  # A larger rotation or scale change between two frames means that optical flow has failed.
IDENTITY_MOTION = np.eye(2, 3)
LANDMARK_SIGMA_FRAMES = 5
# Optical flow's own jitter is smoothed too. The correction is limited, so that abrupt real motion is preserved.
JITTER_SIGMA_FRAMES = 0.9
MAX_JITTER_FRACTION = 0.02  # A fraction of the distance between the eyes.


class FaceView(NamedTuple):
    """The standard view of a face in one frame."""

    pixels: np.ndarray
    grayscale: np.ndarray
    view_to_frame: np.ndarray

    @classmethod
    def from_landmarks(cls, frame: ImageSource, landmarks: np.ndarray) -> FaceView:
        frame_to_view = estimate_similarity_transform(landmarks, LANDMARK_TEMPLATE)
        pixels = warp_image(frame, frame_to_view, (STANDARD_VIEW_PX, STANDARD_VIEW_PX))
        return cls(pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.invertAffineTransform(frame_to_view))


def estimate_face_motion(previous_view: FaceView, current_view: FaceView) -> np.ndarray:
    """Return the 2×3 transform of the face between two frames, or IDENTITY_MOTION if optical flow fails."""
    termination_criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.01)
    tracked_points, _, _ = cv2.calcOpticalFlowPyrLK(
        previous_view.grayscale,
        current_view.grayscale,
        FLOW_GRID_POINTS,
        FLOW_GRID_POINTS.copy(),
        winSize=(15, 15),
        maxLevel=2,
        criteria=termination_criteria,
    )
    start_points = transform_points(previous_view.view_to_frame, FLOW_GRID_POINTS)
    end_points = transform_points(current_view.view_to_frame, tracked_points)
    initial_motion = estimate_similarity_transform(start_points, end_points)
    residuals = np.abs(transform_points(initial_motion, start_points) - end_points).sum(axis=1)
    inlier_indices = residuals.argsort(kind="stable")[:FLOW_INLIER_COUNT]
    motion = estimate_similarity_transform(start_points[inlier_indices], end_points[inlier_indices])
    return motion if np.abs(motion - IDENTITY_MOTION)[:, :2].max() < MAX_LINEAR_MOTION else IDENTITY_MOTION


def smooth_landmarks(motions: list[np.ndarray], detected_landmarks: dict[int, np.ndarray]) -> np.ndarray:
    """Return smoothed landmarks for every frame, of shape (len(motions), 5, 2).

    `motions` holds each frame's motion since the previous frame. `detected_landmarks` holds the detections of some
    frames, by frame index. They are averaged in motion-compensated coordinates over a symmetric window, so the
    result does not lag.
    """
    # Points are complex numbers. The motion from frame 0 to frame i is `scaled_rotations[i] * point + shifts[i]`.
    scaled_rotations = np.ones((len(motions), 1), complex)
    shifts = np.zeros((len(motions), 1), complex)
    for index, motion in enumerate(motions[1:], 1):
        scaled_rotation = motion[:, 0] @ (1, 1j)
        shift = motion[:, 2] @ (1, 1j)
        scaled_rotations[index] = scaled_rotation * scaled_rotations[index - 1]
        shifts[index] = scaled_rotation * shifts[index - 1] + shift

    points = np.zeros((len(motions), 5), complex)
    weights = np.zeros((len(motions), 1))
    for index, landmarks in detected_landmarks.items():
        points[index] = (landmarks @ (1, 1j) - shifts[index]) / scaled_rotations[index]
        weights[index] = 1
    points = gaussian_filter1d(points, LANDMARK_SIGMA_FRAMES, axis=0, mode="constant")
    weights = gaussian_filter1d(weights, LANDMARK_SIGMA_FRAMES, axis=0, mode="constant")
    points = scaled_rotations * points / weights + shifts

    correction = gaussian_filter1d(points, JITTER_SIGMA_FRAMES, axis=0, mode="nearest") - points
    max_correction = MAX_JITTER_FRACTION * np.abs(points[:, :1] - points[:, 1:2])
    points += correction * max_correction / np.maximum(np.abs(correction), max_correction)
    return np.stack([points.real, points.imag], axis=2)
