"""Creates, encodes and decodes the stored JPEG crop of a face."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ...schemas.build_settings import CropSettings
from ..image import ImageSource
from .backend import Face
from .geometry import compute_crop_transform, extract_standard_view, warp_image


@dataclass
class FaceCrop:
    jpeg: bytes
    transform: np.ndarray
    _pixels: np.ndarray
    _crop_settings: CropSettings

    @cached_property
    def view(self) -> np.ndarray:
        """The standard view, extracted from the pixels before JPEG compression."""
        return extract_standard_view(self._pixels, self._crop_settings)


def crop_face(photo: ImageSource, face: Face, crop_settings: CropSettings) -> FaceCrop:
    """Return the aligned crop of `face`. Its JPEG is encoded from pixels only, so it has no metadata of `photo`."""
    transform = compute_crop_transform(face.landmarks, crop_settings)
    pixels = warp_image(photo, transform, (crop_settings.size_px, crop_settings.size_px))
    return FaceCrop(encode_crop(pixels, crop_settings), transform, pixels, crop_settings)


def encode_crop(pixels: np.ndarray, crop_settings: CropSettings) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, crop_settings.jpeg_quality]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_crop(jpeg: bytes, downscale_factor: int = 1) -> np.ndarray:
    """Return the RGB pixels of `jpeg`. A `downscale_factor` of 2, 4 or 8 decodes faster than 1."""
    downscale_flags = {
        1: 0,
        2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
        4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
        8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    }
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB | downscale_flags[downscale_factor])
    assert pixels is not None, "crops are checked against their checksums before they are decoded"
    return pixels


def decode_standard_view(jpeg: bytes, crop_settings: CropSettings) -> np.ndarray:
    return extract_standard_view(decode_crop(jpeg), crop_settings)
