"""Writes aged photos and videos, with metadata that marks them as synthetic."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from ...datasets.file_io import FileSlice
from ...datasets.image import Photo, convert_from_srgb, needs_srgb_conversion, open_image
from ...datasets.video.decoder import DecodedFrame, VideoDecoder, get_colorspace, open_video
from ...datasets.video.encoder import (
    FULL_COLOR_RANGE,
    AudioRemuxer,
    VideoWriter,
    create_yuv_frame,
    get_yuv_planes,
    open_output_video,
)
from ...schemas.reasons import Reason, Rejected
from .window import add_residual

IPTC_DIGITAL_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
SYNTHETIC_MEDIA_NOTICE = "Synthetic: Ageline changed the age of the faces."
SYNTHETIC_MEDIA_COMMENT = f"{SYNTHETIC_MEDIA_NOTICE} {IPTC_DIGITAL_SOURCE_TYPE}"
SYNTHETIC_MEDIA_XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" '
    f'Iptc4xmpExt:DigitalSourceType="{IPTC_DIGITAL_SOURCE_TYPE}"/></rdf:RDF></x:xmpmeta>'
)

PHOTO_OUTPUT_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")

# This divides the frame durations at 24, 25, 30 and 60 fps and at their NTSC variants.
AGED_VIDEO_TIME_BASE_S = Fraction(1, 120_000)
# B-frames are disabled: with them, an MP4 with a variable frame rate would report too short a duration.
AGED_VIDEO_ENCODER_OPTIONS = {"preset": "superfast", "crf": "17", "bf": "0"}
# The luma coefficients of red and blue, by FFmpeg color space ID. Any other ID is treated as BT.601.
LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
BT_601_LUMA_COEFFICIENTS = (0.299, 0.114)

FrameEdits = Sequence[tuple[np.ndarray, np.ndarray]]
"""Pairs of a residual and the transform from the upright frame to its window."""


def reject_animated_image(path: Path) -> None:
    with open_image(path.read_bytes()) as image:
        if image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
            raise Rejected(Reason.UNREADABLE, f"the image is an animated {image.format}. Convert it to a video first")


def write_aged_photo(
    input_path: Path, original_pixels: np.ndarray, aged_pixels: np.ndarray, output_path: Path, file_format: str
) -> None:
    """Write `aged_pixels` upright, with the color profile and transparency of `input_path` but no other metadata."""
    data = input_path.read_bytes()
    with open_image(data) as image:
        icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        if needs_srgb_conversion(icc_profile):
            # Convert only the residual, so that colors outside the sRGB gamut are preserved.
            residual = convert_from_srgb(aged_pixels, icc_profile).astype(np.int16) - convert_from_srgb(
                original_pixels, icc_profile
            )
            original_pixels = Photo(data, apply_profile=False).get_pixels()
            aged_pixels = (original_pixels + residual).clip(0, 255).astype(np.uint8)
        aged_image = Image.fromarray(aged_pixels)
        if image.has_transparency_data and file_format != "JPEG":
            rgba = np.array(ImageOps.exif_transpose(image).convert("RGBA"))
            rgba[..., :3] = (rgba[..., :3] + (aged_pixels.astype(np.int16) - original_pixels)).clip(0, 255)
            aged_image = Image.fromarray(rgba)
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = SYNTHETIC_MEDIA_NOTICE
    exif[ExifTags.Base.Software] = "Ageline"
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", SYNTHETIC_MEDIA_XMP)
    aged_image.save(
        output_path,
        file_format,
        icc_profile=icc_profile,
        exif=exif,
        xmp=SYNTHETIC_MEDIA_XMP.encode(),
        pnginfo=png_info,
        quality=95,
        subsampling=0,
    )


def write_aged_video(
    video: FileSlice,
    iter_edits: Callable[[Iterator[DecodedFrame]], Generator[tuple[DecodedFrame, FrameEdits]]],
    output_path: Path,
    container_format: str,
    thread_count: int,
) -> Iterator[None]:
    """Re-encode every frame of `video` at its original timestamp, with the residuals from `iter_edits` added.

    Yield after each frame. None of the input's metadata, such as its location, is copied.
    """
    with open_video(video) as container:
        time_origins_s = VideoDecoder(container).read_time_origins_s()
    with (
        open_video(video) as input_container,
        ExitStack() as exit_stack,
        open_output_video(output_path, container_format) as output_container,
    ):
        decoder = VideoDecoder(input_container, thread_count)
        output_container.metadata["comment"] = SYNTHETIC_MEDIA_COMMENT
        frames_with_edits = exit_stack.enter_context(closing(iter_edits(decoder.iter_frames(0, include_corrupt=True))))
        first_item = next(frames_with_edits, None)
        if not first_item:
            return
        writer = VideoWriter(
            output_container,
            first_item[0],
            decoder.frame_rate,
            AGED_VIDEO_TIME_BASE_S,
            AGED_VIDEO_ENCODER_OPTIONS | {"threads": str(thread_count)},
        )
        audio_remuxer = AudioRemuxer(video, time_origins_s, output_container, exit_stack)
        pts = -1
        for frame, edits in chain([first_item], frames_with_edits):
            yuv_frame = writer.convert_frame(frame)
            pts = max(pts + 1, round(frame.time_s / AGED_VIDEO_TIME_BASE_S))
            duration_s = (frame.raw_frame.duration or 0) * (frame.raw_frame.time_base or 0) or 1 / decoder.frame_rate
            if edits:
                content_size = writer.get_content_size(frame)
                yuv_frame = _apply_frame_edits(yuv_frame, content_size, frame, decoder.orientation, edits)
            writer.write_frame(yuv_frame, pts, round(duration_s / AGED_VIDEO_TIME_BASE_S))
            audio_remuxer.write_until(frame.time_s)
            yield
        audio_remuxer.write_until(math.inf)
        writer.flush()


def _apply_frame_edits(
    yuv_frame: Any, content_size: tuple[int, int], frame: DecodedFrame, orientation: np.ndarray, edits: FrameEdits
) -> Any:
    """Return `yuv_frame` with `edits` added.

    Residuals are additive, so they are converted to YUV and added to the planes. No other pixel is converted.
    """
    yuv_pixels = yuv_frame.to_ndarray().copy()
    planes = get_yuv_planes(yuv_pixels, content_size)
    for residual, window_transform in edits:
        plane_residuals = cv2.split(cv2.transform(residual, _compute_rgb_to_yuv_matrix(yuv_frame)))
        for plane, plane_residual in zip(planes, plane_residuals, strict=True):
            plane_to_display = _compute_plane_to_display_matrix(plane.shape[::-1], frame, orientation)
            add_residual(plane, plane_residual, window_transform @ plane_to_display)
    return create_yuv_frame(yuv_pixels, yuv_frame)


def _compute_rgb_to_yuv_matrix(yuv_frame: Any) -> np.ndarray:
    red, blue = LUMA_COEFFICIENTS.get(get_colorspace(yuv_frame), BT_601_LUMA_COEFFICIENTS)
    luma = np.array([red, 1 - red - blue, blue])
    matrix = np.stack([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    return matrix if yuv_frame.color_range == FULL_COLOR_RANGE else matrix * np.array([[219], [224], [224]]) / 255


def _compute_plane_to_display_matrix(
    plane_size: Sequence[int], frame: DecodedFrame, orientation: np.ndarray
) -> np.ndarray:
    """Return the 3×3 matrix from a stored plane to the displayed frame. It maps center to center."""
    display_size = np.array([frame.width, frame.height])
    matrix = np.eye(3)
    matrix[:2, :2] = display_size[:, None] * orientation.T / plane_size
    matrix[:2, 2] = (display_size - 1) / 2 - matrix[:2, :2] @ np.subtract(plane_size, 1) / 2
    return matrix
