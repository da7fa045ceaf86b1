"""Samples a whole video as small square images at SAMPLING_FPS, and stores them in the frame cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from ...schemas.build_settings import CropSettings
from ...schemas.reasons import Reason, Rejected
from ..cache import CacheName, Metadata, PackedCache, PackWriter, create_entry_id, open_cache_directory, write_pack
from ..faces.crop import encode_crop
from ..file_io import FileSlice
from ..video.decoder import VideoDecoder, open_video

# Increment after any change to video decoding or sampling that alters a result.
FRAME_CACHE_VERSION = 1
SAMPLING_FPS = 2
SAMPLED_FRAME_SETTINGS = CropSettings(size_px=224, margin=0, jpeg_quality=85)
MAX_VIDEO_HOURS = 10
MIN_SAMPLED_FRAMES = 8
# A video's signature is the video resampled to this many thumbnails of this side length.
SIGNATURE_FRAME_COUNT = 16
SIGNATURE_FRAME_PX = 8


@dataclass(frozen=True)
class SampledFrames:
    frames: list[FileSlice]
    duration_s: float
    signature: np.ndarray
    """A unit vector that is nearly invariant to re-encoding the video."""


def iter_sampled_frames(decoder: VideoDecoder) -> Iterator[np.ndarray]:
    """Yield square RGB images at SAMPLING_FPS. Raise `Rejected` if the video is unreadable, too short or too long.

    Each frame is resized without cropping, so its edges are kept and its aspect ratio is not.
    """
    sample_count = 0
    previous_frame = None
    image = np.empty(0)
    for frame in decoder.iter_frames_at(index / SAMPLING_FPS for index in count()):
        sample_count += 1
        if max(decoder.end_s, sample_count / SAMPLING_FPS) > MAX_VIDEO_HOURS * 3600:
            raise Rejected(Reason.TOO_LARGE, f"the video exceeds the summarization limit of {MAX_VIDEO_HOURS} hours")
        if frame is not previous_frame:
            image = cv2.resize(frame.get_pixels(), (SAMPLED_FRAME_SETTINGS.size_px,) * 2, interpolation=cv2.INTER_AREA)
            previous_frame = frame
        yield image
    if not sample_count:
        raise Rejected(Reason.UNREADABLE, "no frame can be decoded")
    if sample_count < MIN_SAMPLED_FRAMES:
        raise Rejected(
            Reason.TOO_SHORT,
            f"the video is shorter than the summarization minimum of {MIN_SAMPLED_FRAMES / SAMPLING_FPS:g} s",
        )


def open_frame_cache(cache_root: Path) -> PackedCache[SampledFrames]:
    directory = open_cache_directory(cache_root, CacheName.FRAMES, None, FRAME_CACHE_VERSION, ("av", "cv2", "numpy"))
    return PackedCache(directory, _decode_sampled_frames)


def save_sampled_frames(videos: list[FileSlice], directory: Path) -> None:
    """Sample the frames of `videos`, and write each video's outcome to a pack in `directory`."""
    for video in videos:
        video.verify_checksum()
        entry_id = create_entry_id(video)
        with write_pack(directory, [entry_id]) as pack:
            try:
                _write_sampled_frames(pack, entry_id, video)
            except Rejected as rejected:
                pack.add_rejection(entry_id, rejected)


def _write_sampled_frames(pack: PackWriter, entry_id: str, video: FileSlice) -> None:
    parts = []
    thumbnails = []
    with open_video(video) as container:
        decoder = VideoDecoder(container)
        for image in iter_sampled_frames(decoder):
            parts.append(pack.write_part(encode_crop(image, SAMPLED_FRAME_SETTINGS)))
            thumbnails.append(cv2.resize(image, (SIGNATURE_FRAME_PX,) * 2, interpolation=cv2.INTER_AREA))
    thumbnail_rows = np.array(thumbnails, np.float32).reshape(len(thumbnails), -1)
    signature_size = (thumbnail_rows.shape[1], SIGNATURE_FRAME_COUNT)
    signature = cv2.resize(thumbnail_rows, signature_size, interpolation=cv2.INTER_AREA).round().astype(np.uint8)
    pack.add_entry(entry_id, {"duration_s": decoder.end_s, "signature": signature.tobytes().hex()}, parts)


def _decode_sampled_frames(metadata: Metadata, frames: list[FileSlice]) -> SampledFrames:
    thumbnails = np.frombuffer(bytes.fromhex(metadata["signature"]), np.uint8).reshape(SIGNATURE_FRAME_COUNT, -1, 3)
    centered_values = (thumbnails - thumbnails.mean(axis=(0, 1))).ravel()
    signature = centered_values / max(float(np.linalg.norm(centered_values)), 1)
    return SampledFrames(frames, metadata["duration_s"], signature)
