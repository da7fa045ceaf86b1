"""Decodes stored crops into network inputs, optionally augmented, with one affine warp and one color transform."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ...schemas.build_settings import CropSettings
from ..faces.crop import decode_crop
from ..faces.geometry import STANDARD_VIEW_PX, get_standard_window
from ..file_io import FileSlice
from ..hardware import get_thread_count

# The augmentation ranges at `strength=1`.
MAX_ROTATION_RADIANS = 0.12
MAX_LOG_SCALE = 0.08
MAX_SHIFT_FRACTION = 0.03  # Of the window's side length.
MAX_CONTRAST_CHANGE = 0.2
MAX_BRIGHTNESS_CHANGE = 20  # In gray levels, of 255.
MAX_SATURATION_CHANGE = 0.3
GRAYSCALE_PROBABILITY = 0.1

LUMA_MATRIX = np.tile([0.299, 0.587, 0.114], (3, 1))


@dataclass(frozen=True)
class Viewer:
    """Decodes a square window of each stored crop into a view: an RGB array of type uint8, `px` pixels square."""

    left: int
    """The window's left edge, in pixels of the stored crop."""
    top: int
    """The window's top edge, in pixels of the stored crop."""
    side: int
    """The window's side length, in pixels of the stored crop."""
    px: int
    """The side length of the views."""

    @classmethod
    def whole(cls, recipe: CropSettings, px: int) -> Viewer:
        """Return a viewer that resizes the whole crop to `px`. `recipe` is a reader's `index.crop`."""
        return cls(0, 0, recipe.size_px, px)

    @classmethod
    def from_standard_window(cls, crop_settings: CropSettings) -> Viewer:
        """Return a viewer of insightface's standard crop, which is the input of a face recognition network."""
        return cls(*get_standard_window(crop_settings), STANDARD_VIEW_PX)

    def decode_views(self, jpegs: Sequence[bytes]) -> np.ndarray:
        """Return one view of each of `jpegs`, with shape (n, 1, px, px, 3)."""
        return np.array([(view,) for view in map(self._decode_and_warp, jpegs)])

    def decode_views_with_flips(self, jpegs: Sequence[bytes]) -> np.ndarray:
        """Return the view of each of `jpegs` and its horizontal flip, with shape (n, 2, px, px, 3)."""
        return np.array([(view, cv2.flip(view, 1)) for view in map(self._decode_and_warp, jpegs)])

    def augmented(self, crops: Sequence[FileSlice], rng: np.random.Generator, strength: float = 1) -> np.ndarray:
        """Return a randomly augmented view of each of `crops`, with shape (n, px, px, 3), computed on all cores.

        `strength` scales the ranges of rotation, scale, shift, contrast, brightness and saturation, and the probability
        of grayscale. A view is flipped horizontally with probability 0.5 at any `strength`.
        """
        draws = rng.uniform(-1, 1, (len(crops), 9))
        views = np.empty((len(crops), self.px, self.px, 3), np.uint8)

        def augment_crop(index: int) -> None:
            rotation, log_scale, shift_x, shift_y, contrast, brightness, saturation = strength * draws[index, :-2]
            is_grayscale = draws[index, -2] + 1 < 2 * GRAYSCALE_PROBABILITY * strength
            is_flipped = draws[index, -1] < 0
            scale_rotation = np.exp(MAX_LOG_SCALE * log_scale + 1j * MAX_ROTATION_RADIANS * rotation)
            shift = MAX_SHIFT_FRACTION * complex(shift_x, shift_y)
            view = self._decode_and_warp(crops[index].read(), scale_rotation, shift, is_flipped)
            saturation_factor = 0 if is_grayscale else 1 + MAX_SATURATION_CHANGE * saturation
            saturation_matrix = saturation_factor * np.eye(3) + (1 - saturation_factor) * LUMA_MATRIX
            color_matrix = (1 + MAX_CONTRAST_CHANGE * contrast) * saturation_matrix
            offset = np.full((3, 1), MAX_BRIGHTNESS_CHANGE * brightness - 128 * MAX_CONTRAST_CHANGE * contrast)
            cv2.transform(view, np.hstack([color_matrix, offset]), views[index])

        list(_get_augmentation_pool().map(augment_crop, range(len(crops))))
        return views

    def _decode_and_warp(
        self, jpeg: bytes, scale_rotation: complex = 1, shift: complex = 0, is_flipped: bool = False
    ) -> np.ndarray:
        """Return one view. Points are complex numbers x + iy, and `shift` is a fraction of `side`."""
        reduction = max(factor for factor in (1, 2, 4, 8) if factor == 1 or factor * self.px <= self.side)
        # One pixel of the view spans `x_step` horizontally and `1j * y_step` vertically in the decoded crop.
        y_step = scale_rotation * self.side / self.px / reduction
        x_step = -y_step if is_flipped else y_step
        center = (complex(self.left, self.top) + self.side * (0.5 + 0.5j + shift)) / reduction - (0.5 + 0.5j)
        corner = center - (x_step + 1j * y_step) * (self.px - 1) / 2
        view_to_crop = np.array([[x_step.real, -y_step.imag, corner.real], [x_step.imag, y_step.real, corner.imag]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            decode_crop(jpeg, reduction), view_to_crop, (self.px,) * 2, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )


@cache
def _get_augmentation_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count("cpu"))


# A forked `DataLoader` worker inherits the pool, but not its threads.
os.register_at_fork(after_in_child=_get_augmentation_pool.cache_clear)
