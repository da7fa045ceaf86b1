"""Decodes a photo of any supported format to upright 8-bit sRGB, and rejects damaged files.

It also detects the JPEG damage that libjpeg reports only as a warning.
"""

import io
import math
import re
from functools import lru_cache
from typing import Protocol

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ..schemas.reasons import Reason, Rejected

MAX_PIXELS = 250_000_000
# Most of a JPEG's decoding time is independent of scale, so a smaller first pass saves less than a second pass costs.
MIN_DECODE_SIZE_PX = 1000
PHOTO_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
MAX_HIGH_BYTE_OF_14_BITS = 63

END_MARKER = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
ZERO_FILL = bytes(256)
MISSING_DATA_GRAY = 128  # The value with which libjpeg fills rows that have no data.
_CORRUPTION_WARNING_PATTERN = re.compile(r"(?i)premature end|bad (huffman|arithmetic) code|instead of RST")

BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_UNIT_FLOAT = 4  # Floats on a scale of 0 to 1 may exceed 1 in highlights.
SRGB_TOLERANCE = 2  # A profile that changes no test pixel by more than this many 8-bit levels counts as sRGB.
_PROFILE_TEST_PIXELS = np.random.default_rng(0).integers(0, 256, (1, 256, 3), np.uint8)


class ImageSource(Protocol):
    """A photo, or a frame of a video."""

    width: int
    height: int

    def get_pixels(self, scale: float = 1.0) -> np.ndarray:
        """Return the whole upright image as RGB, at `scale` times its size or larger."""
        ...


class Photo:
    """An encoded photo. A JPEG is decoded lazily, at the lowest resolution that `get_pixels` needs."""

    def __init__(self, data: bytes, apply_profile: bool = True) -> None:
        self._data = add_end_marker(data) if data.startswith(b"\xff\xd8") else data
        self._apply_profile = apply_profile
        self._pixels: np.ndarray | None = None
        try:
            self._header = open_image(self._data)
        except Image.DecompressionBombError as error:  # Raised only if `configure_process` has not been called.
            raise Rejected(Reason.TOO_LARGE, str(error)) from error
        except Exception as error:
            detail = "not an image in a supported format" if data else "the file is empty"
            raise Rejected(Reason.UNREADABLE, detail) from error
        self._stored_size = self._header.size
        width, height = self._stored_size
        if width * height > MAX_PIXELS:
            raise Rejected(Reason.TOO_LARGE, f"image size {width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
        self._decoded_scale = 0.0
        if isinstance(self._header, JpegImageFile):
            is_transposed = self._header.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            self.width = height if is_transposed else width
            self.height = width if is_transposed else height
        else:
            self.height, self.width = self.get_pixels().shape[:2]

    def get_pixels(self, scale: float = 1.0) -> np.ndarray:
        """Return the whole upright image as RGB, at `scale` times its size or larger."""
        scale = min(scale, 1.0)
        if self._pixels is None or self._decoded_scale < scale:
            try:
                image = self._header if self._pixels is None else open_image(self._data)
                draft_scale = max(scale, MIN_DECODE_SIZE_PX / max(image.size))
                image.draft(None, (math.ceil(image.width * draft_scale), math.ceil(image.height * draft_scale)))
                self._decoded_scale = min(1.0, max(image.size) / max(self._stored_size))
                self._pixels = self._decode_image(image)
            except MemoryError, Rejected:
                raise
            except Exception as error:  # Decoders raise many exception types for a damaged file.
                raise Rejected(Reason.UNREADABLE, str(error)) from error
        return self._pixels

    def _decode_image(self, image: Image.Image) -> np.ndarray:
        icc_profile = image.info.get("icc_profile") if self._apply_profile else None
        if isinstance(image, JpegImageFile):
            pixels = decode_jpeg(self._data, *image.size)
            if pixels is None or image.mode == "CMYK" or (image.mode == "L" and icc_profile):
                check_jpeg_not_truncated(np.asarray(image))
            elif image.getexif().get(ExifTags.Base.Orientation, 1) == 1 and not needs_srgb_conversion(icc_profile):
                return pixels
            else:
                image = _replace_pixels(image, pixels)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = convert_to_srgb(image, icc_profile)
        if image.format in ("PNG", "TIFF") and image.mode == "RGB" and pixels.max() <= MAX_HIGH_BYTE_OF_14_BITS:
            # Pillow keeps only the high byte of 16-bit color, which is almost black if fewer bits are in use.
            values = cv2.imdecode(np.frombuffer(self._data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
            if values is not None and values.dtype == np.uint16:
                return convert_to_srgb(Image.fromarray(scale_to_8_bits(values)), icc_profile)
        return pixels


def open_image(data: bytes) -> Image.Image:
    """Return a Pillow image with only its header read.

    The HEIF plug-in is called directly, because registering it would change Pillow for the importing program.
    """
    try:
        return Image.open(io.BytesIO(data), formats=PHOTO_FORMATS)
    except UnidentifiedImageError:
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))


def decode_jpeg(data: bytes, width: int, height: int) -> np.ndarray | None:
    """Return RGB pixels at `width` by `height`, or None if only a lenient decoder can read the file.

    Raise `Rejected` if image data is missing or corrupt.
    """
    try:
        return simplejpeg.decode_jpeg(data, fastdct=False, fastupsample=False, min_width=width, min_height=height)
    except ValueError as warning:
        # An interrupted copy leaves zeros, which decode as valid blocks until some bytes are left over.
        scan = data.rpartition(START_OF_SCAN)[2].partition(END_MARKER)[0]
        if "extraneous" in str(warning) and scan.endswith(ZERO_FILL):  # Padding, if the rest is complete.
            return decode_jpeg(data.replace(scan, scan.rstrip(b"\0") + bytes(4)), width, height)
        is_zero_filled = "extraneous" in str(warning) and ZERO_FILL in scan
        if is_zero_filled or _CORRUPTION_WARNING_PATTERN.search(str(warning)):
            raise Rejected(Reason.UNREADABLE, f"the JPEG is truncated or damaged ({warning})") from None
        return None


def add_end_marker(data: bytes) -> bytes:
    """Return `data` with an end marker, which some encoders omit and libjpeg requires."""
    return data if data.endswith(END_MARKER) else data + END_MARKER


def check_jpeg_not_truncated(pixels: np.ndarray) -> None:
    """Raise `Rejected` if a lenient decoder has filled missing rows with gray."""
    if (pixels[-1] == MISSING_DATA_GRAY).all() and not (pixels[0] == MISSING_DATA_GRAY).all():
        raise Rejected(Reason.UNREADABLE, "the JPEG is truncated: its last rows have no data")


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> np.ndarray:
    """Return RGB pixels, with transparent areas white."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    transform = icc_profile and _build_color_transform(icc_profile, image.mode, to_srgb=True)
    if transform:
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def convert_from_srgb(pixels: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """Return sRGB `pixels` converted to the color space of `icc_profile`."""
    transform = icc_profile and _build_color_transform(icc_profile, "RGB", to_srgb=False)
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


def needs_srgb_conversion(icc_profile: bytes | None) -> bool:
    """Return whether RGB pixels with this profile differ from sRGB."""
    return bool(icc_profile and _build_color_transform(icc_profile, "RGB", to_srgb=True))


def scale_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Return `values` as uint8, scaled by the smallest bit depth that holds them all.

    The dtype does not give the range, because cameras store 10 or 12 bits in 16-bit files.
    """
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    is_unit_float = peak <= MAX_UNIT_FLOAT and (values % 1).any()
    white_level = 1 if is_unit_float else next((2**bits - 1 for bits in BIT_DEPTHS if peak < 2**bits), peak)
    return (values * (255 / white_level)).clip(0, 255).round().astype(np.uint8)


@lru_cache(16)
def _build_color_transform(icc_profile: bytes, mode: str, to_srgb: bool) -> ImageCms.ImageCmsTransform | None:
    """Return the transform between `icc_profile` and sRGB.

    Return None if the profile is equivalent to sRGB, or if it is damaged or does not match `mode`: image viewers
    ignore such profiles too.
    """
    try:
        profiles = [ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)), ImageCms.createProfile("sRGB")]
        source_profile, target_profile = profiles if to_srgb else reversed(profiles)
        transform = ImageCms.buildTransform(source_profile, target_profile, mode, "RGB")
    except ImageCms.PyCMSError, OSError:
        return None
    if mode == "RGB":
        converted = np.asarray(transform.apply(Image.fromarray(_PROFILE_TEST_PIXELS)), int)
        if np.abs(converted - _PROFILE_TEST_PIXELS).max() <= SRGB_TOLERANCE:
            return None
    return transform


def _replace_pixels(image: Image.Image, pixels: np.ndarray) -> Image.Image:
    """Return an image of `pixels` with the EXIF orientation of `image`."""
    decoded = Image.fromarray(pixels)
    decoded.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return decoded
