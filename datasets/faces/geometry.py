"""Transforms between a photo, its stored face crop, and the 112 px standard view that face networks take."""

import math

import cv2
import numpy as np

from ...schemas.build_settings import CropSettings
from ..image import ImageSource

STANDARD_VIEW_PX = 112
# Where insightface's recognition networks expect the eyes, the nose and the mouth corners in their 112 px input.
LANDMARK_TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def estimate_similarity_transform(points: np.ndarray, target_points: np.ndarray) -> np.ndarray:
    """Return the 2×3 similarity transform from `points` to `target_points`, by least squares in the complex plane."""
    # For so few points, Python's complex numbers are faster than NumPy.
    sources = [complex(*xy) for xy in points.tolist()]
    targets = [complex(*xy) for xy in target_points.tolist()]
    source_center = sum(sources) / len(sources)
    covariance = 0j
    variance = 0.0
    for source, target in zip(sources, targets, strict=True):
        covariance += (source - source_center).conjugate() * target
        variance += abs(source - source_center) ** 2
    scaled_rotation = covariance / (variance or math.nan)
    shift = sum(targets) / len(targets) - scaled_rotation * source_center
    return np.array(
        [
            [scaled_rotation.real, -scaled_rotation.imag, shift.real],
            [scaled_rotation.imag, scaled_rotation.real, shift.imag],
        ]
    )


def transform_points(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ transform[:, :2].T + transform[:, 2]


def get_box_corners(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], dtype=float)


def estimate_face_box(landmarks: np.ndarray) -> np.ndarray:
    """Return the xyxy box that the detector would give a face with `landmarks`."""
    view_to_photo = estimate_similarity_transform(LANDMARK_TEMPLATE, landmarks)
    center = transform_points(view_to_photo, np.array([56.0, 62.0]))
    half_size = np.hypot(*view_to_photo[0, :2]) * np.array([39, 52])
    if abs(view_to_photo[1, 0]) > abs(view_to_photo[0, 0]):  # The face's vertical axis is closer to horizontal.
        half_size = half_size[::-1]
    return np.concatenate([center - half_size, center + half_size])


def get_roll_degrees(landmarks: np.ndarray) -> float:
    """Return the clockwise in-plane rotation of a face, from -180 to 180."""
    view_to_photo = estimate_similarity_transform(LANDMARK_TEMPLATE, landmarks)
    return math.degrees(math.atan2(view_to_photo[1, 0], view_to_photo[0, 0]))


def order_landmarks(landmarks_xy: tuple[float, ...]) -> np.ndarray:
    """Return the five points in the template's order, even if the source lists the subject's left side first."""
    points = np.reshape(landmarks_xy, (5, 2))
    x_axis = points[1] - points[0] + points[4] - points[3]
    y_axis = points[3] + points[4] - points[0] - points[1]
    is_mirrored = x_axis[0] * y_axis[1] < x_axis[1] * y_axis[0]
    return points[[1, 0, 2, 4, 3]] if is_mirrored else points


def get_standard_window(crop_settings: CropSettings) -> tuple[int, int, int]:
    """Return the left, top and side length of insightface's standard crop within the stored crop, in pixels.

    The margin above the forehead is larger than the margin below the chin.
    """
    side_px = round(crop_settings.size_px / (1 + 2 * crop_settings.margin))
    total_margin_px = crop_settings.size_px - side_px
    return total_margin_px // 2, round(total_margin_px * 0.58), side_px


def compute_crop_transform(landmarks: np.ndarray, crop_settings: CropSettings) -> np.ndarray:
    """Return the 2×3 transform from photo coordinates to the coordinates of the stored crop."""
    left, top, side_px = get_standard_window(crop_settings)
    crop_landmarks = (LANDMARK_TEMPLATE + 0.5) * side_px / STANDARD_VIEW_PX - 0.5 + (left, top)
    return estimate_similarity_transform(landmarks, crop_landmarks)


def extract_standard_view(crop: np.ndarray, crop_settings: CropSettings) -> np.ndarray:
    """Return the 112 px input of a face network from the pixels of a stored crop."""
    left, top, side_px = get_standard_window(crop_settings)
    window = crop[top : top + side_px, left : left + side_px]
    interpolation = cv2.INTER_LINEAR if side_px < 2 * STANDARD_VIEW_PX else cv2.INTER_AREA
    return cv2.resize(window, (STANDARD_VIEW_PX, STANDARD_VIEW_PX), interpolation=interpolation)


def warp_image(photo: ImageSource, transform: np.ndarray, output_size: tuple[int, int]) -> np.ndarray:
    """Return `photo` warped by `transform`, with antialiasing. Pixels outside the photo are black."""
    scale = float(np.hypot(*transform[0, :2]))
    pixels = photo.get_pixels(scale)
    inverse = _rescale_transform(
        cv2.invertAffineTransform(transform), np.divide(pixels.shape[1::-1], (photo.width, photo.height))
    )
    block_px = int(np.hypot(*inverse[0, :2]) + 0.25)
    if block_px > 1:  # Bilinear sampling would skip pixels, so average whole blocks of the region first.
        region_corners = transform_points(inverse, get_box_corners(-1, -1, *output_size))
        left, top = np.maximum(region_corners.min(axis=0), 0).astype(int)
        right, bottom = np.maximum(region_corners.max(axis=0) + block_px, 0).astype(int)
        region = pixels[top:bottom, left:right]
        row_count = region.shape[0] // block_px
        column_count = region.shape[1] // block_px
        if row_count and column_count:
            region = region[: row_count * block_px, : column_count * block_px]
            pixels = cv2.resize(region, (column_count, row_count), interpolation=cv2.INTER_AREA)
            inverse[:, 2] -= (left, top)
            inverse = _rescale_transform(inverse, np.full(2, 1 / block_px))
    return cv2.warpAffine(pixels, inverse, output_size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def compute_outside_fraction(region: np.ndarray, transform: np.ndarray, width: int, height: int) -> float:
    """Return the fraction of the convex polygon `region` that lies outside a photo of `width` by `height` pixels.

    `transform` maps the photo's coordinates to those of `region`.
    """
    photo_corners = transform_points(transform, get_box_corners(-0.5, -0.5, width - 0.5, height - 0.5))
    region = region.astype(np.float32)
    inside_area, _ = cv2.intersectConvexConvex(region, photo_corners.astype(np.float32))
    return min(1.0, max(0.0, 1 - inside_area / cv2.contourArea(region)))


def _rescale_transform(transform: np.ndarray, factor_xy: np.ndarray) -> np.ndarray:
    """Return `transform` followed by a resize by `factor_xy`, which aligns pixel edges rather than pixel centers."""
    scaled_transform = transform * factor_xy[:, None]
    scaled_transform[:, 2] += (factor_xy - 1) / 2
    return scaled_transform
