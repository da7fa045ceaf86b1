"""Videos for tests: indexed frames, scikit-image's astronaut in motion, and the real speeches if present."""

from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
import skimage.data

from ageline.datasets.file_io import FileSlice
from ageline.datasets.hashing import hash_file

from .paths import REAL_DATA_DIRECTORY


def write_video(path, frames, codec="libx264", times_ms=None, configure_stream=None, container_options=None, **options):
    """Write `frames` at 25 frames per second, or at the timestamps `times_ms`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options or {}) as container:
        default_options = {"preset": "ultrafast", "crf": "20"} if codec == "libx264" else {}
        stream = container.add_stream(codec, 25, options=default_options | options)
        if times_ms is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
                if configure_stream:
                    configure_stream(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = index if times_ms is None else times_ms[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_concatenated_video(path, *segments):
    """Concatenate one MPEG-TS file per segment. A segment is a pair of frames and their pixel aspect ratio."""
    data = b""
    for frames, aspect in segments:

        def set_aspect_ratio(stream, aspect=aspect):
            stream.cctx.sample_aspect_ratio = Fraction(aspect)

        write_video(path, frames, configure_stream=set_aspect_ratio)
        data += path.read_bytes()
    path.write_bytes(data)
    return path


def write_video_with_audio(path, frames, codec="aac", sample_rate=44100, audio_delay_s=0, **options):
    """Write `frames` with a tone of 300 Hz plus 100 Hz per elapsed second, which starts at `audio_delay_s`."""
    with av.open(str(path), "w", options=options) as container:
        video_stream = container.add_stream("libx264", 25, options={"preset": "ultrafast", "g": "50"})
        audio_stream = container.add_stream(codec, sample_rate, layout="mono")
        video_stream.cctx.height, video_stream.cctx.width = frames[0].shape[:2]
        for index, pixels in enumerate(frames):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            times_s = np.arange(index * sample_rate // 25, (index + 1) * sample_rate // 25) / sample_rate
            if times_s[0] >= audio_delay_s:
                tone = 0.3 * np.sin(2 * np.pi * (300 + 100 * (index // 25)) * times_s)
                audio_frame = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), "fltp", "mono")
                audio_frame.sample_rate = sample_rate
                audio_frame.pts = index * sample_rate // 25
                audio_frame.time_base = Fraction(1, sample_rate)
                container.mux(audio_stream.encode(audio_frame))
        container.mux([*video_stream.encode(), *audio_stream.encode()])
    return path


def create_file_slice(path):
    return FileSlice(str(path), 0, path.stat().st_size, hash_file(path))


def create_indexed_frames(count):
    """Return `count` frames, each of which encodes its index as ten black or white bars."""
    return [
        np.tile((index >> np.arange(10) & 1).repeat(16).astype(np.uint8)[:, None] * 255, (32, 1, 3))
        for index in range(count)
    ]


def decode_frame_index(frame):
    return int((frame.get_pixels()[16, 8::16, 0] > 127) @ 2 ** np.arange(10))


def create_shifted_frames(shifts_xy):
    """Return a frame of the astronaut's head for each translation in `shifts_xy`."""
    photo = skimage.data.astronaut()
    return [cv2.warpAffine(photo, np.array([[1, 0, x - 100], [0, 1, y - 15]], float), (256, 224)) for x, y in shifts_xy]


def create_oscillating_frames(count):
    return create_shifted_frames([(12 * np.sin(index / 9), 6 * np.cos(index / 13)) for index in range(count)])


@cache
def load_speech_frames(name):
    """Return the frames of the real speech whose file name contains `name`, resized to 256 px."""
    with av.open(str(next((REAL_DATA_DIRECTORY / "clips").glob(f"*{name}*.mp4")))) as container:
        return [frame.to_ndarray(width=256, height=256, format="rgb24") for frame in container.decode(video=0)]
