"""Measures the quality of a face, and checks the measurements against the `clean` thresholds."""

import cv2
import numpy as np

from ...schemas.build_settings import CleanSettings, CropSettings
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import FaceMeasurements
from ..image import ImageSource
from .backend import Face
from .geometry import LANDMARK_TEMPLATE, compute_outside_fraction, estimate_similarity_transform, get_box_corners

# The inner face spans the brows to the lips, in pixels of the standard view. Even the tightest crops contain it.
INNER_FACE_LEFT = 30
INNER_FACE_TOP = 42
INNER_FACE_RIGHT = 82
INNER_FACE_BOTTOM = 100

QUALITY_REASONS = (Reason.TOO_SMALL, Reason.CUT_OFF, Reason.UNDEREXPOSED, Reason.BLURRED)


def measure_face(
    photo: ImageSource, face: Face, transform: np.ndarray, view: np.ndarray, crop_settings: CropSettings
) -> FaceMeasurements:
    """Return the measurements of `face`, rounded so that the manifest and the shards' JSON hold identical values.

    `transform` maps `photo` to the stored crop, and `view` is the crop's standard view.
    """
    crop_corners = get_box_corners(-0.5, -0.5, crop_settings.size_px - 0.5, crop_settings.size_px - 0.5)
    return FaceMeasurements(
        width=photo.width,
        height=photo.height,
        box_xyxy=face.box_xyxy.round(2).tolist(),
        landmarks_xy=face.landmarks.ravel().round(2).tolist(),
        det_score=round(face.score, 4),
        det_attempt=face.detection_pass,
        transform=transform.ravel().round(6).tolist(),
        face_px=round(face.size_px, 1),
        padded_share=round(compute_outside_fraction(crop_corners, transform, photo.width, photo.height), 4),
        cut_share=round(measure_truncation(photo, face), 4),
        sharpness=round(measure_sharpness(view), 4),
        luminance=round(measure_luminance(view), 1),
    )


def measure_truncation(photo: ImageSource, face: Face) -> float:
    """Return the fraction of the inner face that lies outside `photo`."""
    inner_face_corners = get_box_corners(INNER_FACE_LEFT, INNER_FACE_TOP, INNER_FACE_RIGHT, INNER_FACE_BOTTOM)
    photo_to_view = estimate_similarity_transform(face.landmarks, LANDMARK_TEMPLATE)
    return compute_outside_fraction(inner_face_corners, photo_to_view, photo.width, photo.height)


def measure_luminance(view: np.ndarray) -> float:
    """Return the mean gray level of the inner face, from 0 to 255."""
    inner_face = view[INNER_FACE_TOP:INNER_FACE_BOTTOM, INNER_FACE_LEFT:INNER_FACE_RIGHT]
    return cv2.mean(cv2.cvtColor(inner_face, cv2.COLOR_RGB2GRAY))[0]


def measure_sharpness(view: np.ndarray) -> float:
    """Return the standard deviation of the inner face's Laplacian, divided by the inner face's contrast.

    Without the division, dim photos and dark skin would be measured as blurred.
    """
    inner_face = view[INNER_FACE_TOP:INNER_FACE_BOTTOM, INNER_FACE_LEFT:INNER_FACE_RIGHT]
    grayscale = cv2.cvtColor(inner_face, cv2.COLOR_RGB2GRAY).astype(np.float32)
    laplacian = cv2.Laplacian(cv2.GaussianBlur(grayscale, (3, 3), 0), cv2.CV_32F)
    return float(cv2.meanStdDev(laplacian)[1].item() / (cv2.meanStdDev(grayscale)[1].item() + 1))


def find_quality_violation(measurements: FaceMeasurements, settings: CleanSettings) -> Rejected | None:
    """Return the rejection for the first threshold of `settings` that `measurements` violate, or None."""
    return find_threshold_violation(
        measurements.face_px, measurements.cut_share, measurements.sharpness, measurements.luminance, settings
    )


def find_threshold_violation(
    face_px: float, truncated_fraction: float, sharpness: float, luminance: float | None, settings: CleanSettings
) -> Rejected | None:
    """Return the rejection for the first violated threshold, or None. A `luminance` of None is not checked."""
    if face_px < settings.min_face_px:
        return Rejected(
            Reason.TOO_SMALL, f"face size {face_px:g} px is below clean.min_face_px={settings.min_face_px:g}"
        )
    if truncated_fraction > settings.max_cut_share:
        return Rejected(
            Reason.CUT_OFF,
            f"{truncated_fraction:.0%} of the face is outside the photo, "
            f"which exceeds clean.max_cut_share={settings.max_cut_share:g}",
        )
    if luminance is not None and luminance < settings.min_luminance:
        return Rejected(
            Reason.UNDEREXPOSED, f"mean luminance {luminance:g} is below clean.min_luminance={settings.min_luminance:g}"
        )
    if sharpness < settings.min_sharpness:
        return Rejected(
            Reason.BLURRED, f"sharpness {sharpness:g} is below clean.min_sharpness={settings.min_sharpness:g}"
        )
    return None
