"""Extracts the aligned square window in which a face is aged, and composites the result into the image.

Every face is aligned to one template, so a gallery photo's features are valid for any frame. A residual is a float
array in gray levels, with the window's shape. It is added to the image, which preserves detail that the window lacks.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from ...datasets.faces.geometry import (
    LANDMARK_TEMPLATE,
    STANDARD_VIEW_PX,
    estimate_similarity_transform,
    get_box_corners,
    transform_points,
    warp_image,
)
from ...datasets.image import ImageSource

# The window's extent in the standard view. It approximates the tight crops of UTKFace and AGFW.
WINDOW_SIDE_PX = STANDARD_VIEW_PX * 10 / 11
WINDOW_ORIGIN_XY = STANDARD_VIEW_PX * np.array([1, 3]) / 22
# The face mask is a superellipse.
MASK_WIDTH = 0.92  # As a fraction of the window's width.
MASK_NORM_ORDER = 2.6
MASK_FEATHER_WIDTH = 0.25  # As a fraction of the mask's radius.
BORDER_INSET_PX = 2  # In window pixels: the distance inside the image's edge from which the border is replicated.
NOSE_BRIDGE_REGION = np.s_[22:35, 36:44]  # In a window resized to 80 px per side.
GLASSES_SCORE_EPSILON = 0.1


class FaceWindow(NamedTuple):
    pixels: np.ndarray
    landmarks: np.ndarray
    """As fractions of the side length. After alignment, they vary with pose and expression."""
    transform: np.ndarray
    """The 2×3 matrix from the image to the window."""


class ArrayImage:
    """Adapts an array to `ImageSource`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def get_pixels(self, scale: float = 1.0) -> np.ndarray:
        return self._pixels


def extract_face_window(image: ImageSource, landmarks: np.ndarray, size_px: int) -> FaceWindow:
    transform = _estimate_window_transform(landmarks, size_px)
    pixels = warp_image(image, transform, (size_px, size_px))
    pixels = _replicate_image_border(pixels, transform, (image.width, image.height))
    return FaceWindow(pixels, compute_window_landmarks(landmarks), transform)


def extract_window_from_crop(
    crop: np.ndarray, crop_transform: np.ndarray, landmarks: np.ndarray, original_size: tuple[int, int], size_px: int
) -> FaceWindow:
    """Return the face window of `crop`.

    `landmarks` and `original_size` refer to the original image, which `crop_transform` maps to the crop.
    """
    window = extract_face_window(ArrayImage(crop), transform_points(crop_transform, landmarks), size_px)
    original_to_window = _estimate_window_transform(landmarks, size_px)
    return window._replace(pixels=_replicate_image_border(window.pixels, original_to_window, original_size))


def compute_window_landmarks(landmarks: np.ndarray) -> np.ndarray:
    """Return `landmarks` in the window, as fractions of its side length."""
    return transform_points(_estimate_window_transform(landmarks, 1), landmarks) + 0.5


def remap_pixels(
    pixels: np.ndarray, source_coordinates: np.ndarray, interpolation: int = cv2.INTER_CUBIC
) -> np.ndarray:
    """Return `pixels` sampled at `source_coordinates`, which holds an (x, y) pair for each output pixel."""
    source_x, source_y = cv2.split(source_coordinates)
    return cv2.remap(pixels, source_x, source_y, interpolation, borderMode=cv2.BORDER_REPLICATE)


def compute_glasses_score(pixels: np.ndarray) -> float:
    """Return the log strength of the sharpest horizontal line across the nose bridge, which indicates glasses."""
    gray = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (80, 80), interpolation=cv2.INTER_AREA)
    bridge = gray[NOSE_BRIDGE_REGION]
    return float(np.log(np.abs(np.diff(bridge.mean(axis=1), 2)).max() / (bridge.mean() + 1) + GLASSES_SCORE_EPSILON))


@cache
def get_pixel_grid(size_px: int) -> np.ndarray:
    """Return the (x, y) coordinates of each pixel, in shape (size_px, size_px, 2)."""
    return np.stack(np.meshgrid(np.arange(size_px), np.arange(size_px)), axis=2).astype(np.float32)


@cache
def get_face_mask(size_px: int) -> np.ndarray:
    """Return a mask of shape (size_px, size_px, 1) whose value and slope both fall to 0 within the window."""
    offsets = np.abs(get_pixel_grid(size_px) / (size_px - 1) * 2 - 1) / (MASK_WIDTH, 1)
    ramp = ((1 - np.linalg.norm(offsets, MASK_NORM_ORDER, axis=2, keepdims=True)) / MASK_FEATHER_WIDTH).clip(0, 1)
    return (ramp**2 * (3 - 2 * ramp)).astype(np.float32)


def add_residual(pixels: np.ndarray, residual: np.ndarray, transform: np.ndarray) -> None:
    """Add `residual` to the 8-bit `pixels` in place. Both have one channel, or both have three.

    `transform` maps `pixels` to the residual's window.
    """
    window_corners = get_box_corners(0, 0, len(residual), len(residual))
    corners = transform_points(cv2.invertAffineTransform(transform), window_corners)
    image_size = pixels.shape[1::-1]
    left, top = corners.min(axis=0).clip(0, image_size).astype(int)
    right, bottom = (corners.max(axis=0) + 1).clip(0, image_size).astype(int)
    region = pixels[top:bottom, left:right]
    if not region.size:
        return
    downscale_factor = np.sqrt(abs(np.linalg.det(transform[:, :2])))
    if downscale_factor > 1.25:  # Without a low-pass filter, fine lines would alias on a small face.
        residual = cv2.GaussianBlur(residual, (0, 0), 0.4 * downscale_factor)
    region_to_window = np.column_stack([transform[:, :2], transform_points(transform, np.array([left, top]))])
    warped_residual = cv2.warpAffine(
        residual, region_to_window, region.shape[1::-1], flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    )
    region[:] = cv2.add(region, warped_residual, dtype=cv2.CV_8U)


def _estimate_window_transform(landmarks: np.ndarray, size_px: int) -> np.ndarray:
    template = (LANDMARK_TEMPLATE + 0.5 - WINDOW_ORIGIN_XY) * size_px / WINDOW_SIDE_PX - 0.5
    return estimate_similarity_transform(landmarks, template)


def _replicate_image_border(pixels: np.ndarray, transform: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return the window `pixels` with the image's edge replicated over the black padding outside the image.

    The padding would otherwise be mistaken for a feature of age.
    """
    window_to_image = cv2.invertAffineTransform(transform)
    inset = BORDER_INSET_PX / np.hypot(*transform[0, :2])
    max_xy = np.subtract(image_size, 1 + inset)
    corners = transform_points(window_to_image, get_box_corners(0, 0, len(pixels), len(pixels)))
    if (corners >= inset).all() and (corners <= max_xy).all():
        return pixels
    clamped_xy = cv2.transform(get_pixel_grid(len(pixels)), window_to_image).clip(inset, max_xy).astype(np.float32)
    return remap_pixels(pixels, cv2.transform(clamped_xy, transform), cv2.INTER_LINEAR)
