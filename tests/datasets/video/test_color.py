"""Frames are decoded to progressive sRGB from any color space and field order."""

import av
import numpy as np
import pytest

from ageline.datasets.video.decoder import read_frames
from ageline.schemas.reasons import Rejected
from support.videos import create_file_slice, create_indexed_frames, decode_frame_index, write_video

BT_709_TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
SKIN_RGB = np.array([200, 140, 110])


def write_solid_color_video(path, size, yuv, pixel_format="yuv420p", **tags):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, options={"preset": "ultrafast", "qp": "1"})
        stream.cctx.width, stream.cctx.height = size
        stream.cctx.pix_fmt = pixel_format
        frame = av.VideoFrame(*size, pixel_format)
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
            setattr(frame, name, value)
        dtype = np.dtype(np.uint8 if pixel_format == "yuv420p" else np.uint16)
        for plane, value in zip(frame.planes, yuv, strict=True):
            plane.update(np.full(plane.buffer_size // dtype.itemsize, round(value), dtype).tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    return create_file_slice(path)


def convert_to_yuv(rgb, red_weight, blue_weight):
    """Convert `rgb`, with values from 0 to 1, to limited-range 8-bit YUV."""
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    chroma = (rgb[2] - luma) / (1 - blue_weight), (rgb[0] - luma) / (1 - red_weight)
    return np.array([16 + 219 * luma, 128 + 112 * chroma[0], 128 + 112 * chroma[1]])


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def read_color(video):
    return next(read_frames(video)).get_pixels()[8, 8]


@pytest.mark.parametrize(("size", "weights"), [((1280, 720), (0.2126, 0.0722)), ((640, 480), (0.299, 0.114))])
def test_untagged_video_color_matrix_depends_on_resolution(tmp_path, size, weights):
    video = write_solid_color_video(tmp_path / "a.mp4", size, convert_to_yuv(SKIN_RGB / 255, *weights))
    assert read_color(video) == pytest.approx(SKIN_RGB, abs=3)


@pytest.mark.parametrize(
    ("transfer", "signal", "expected"),
    [(16, encode_pq(203 * BT_709_TO_2020 @ (SKIN_RGB / 255) ** 2.4), SKIN_RGB), (18, np.full(3, 0.75), [255] * 3)],
    ids=["PQ skin", "HLG white"],
)
def test_hdr_is_mapped_to_srgb(tmp_path, transfer, signal, expected):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    yuv = 4 * convert_to_yuv(signal, 0.2627, 0.0593)
    video = write_solid_color_video(tmp_path / "a.mp4", (64, 64), yuv, "yuv420p10le", **tags)
    assert read_color(video) == pytest.approx(expected, abs=8)


@pytest.mark.parametrize("matrix", [8, 14], ids=["YCgCo", "ICtCp"])
def test_unsupported_matrix_is_rejected(tmp_path, matrix):
    with pytest.raises(Rejected, match="cannot be converted"):
        read_color(write_solid_color_video(tmp_path / "a.mp4", (64, 64), (100, 128, 128), colorspace=matrix))


def test_deinterlacing_removes_combing_and_keeps_all_frames(tmp_path):
    frames = []
    for index, index_frame in enumerate(create_indexed_frames(12)):
        moving_bar = np.zeros((64, 160, 3), np.uint8)
        moving_bar[::2, 12 * index : 12 * index + 6] = 255
        moving_bar[1::2, 12 * index + 6 : 12 * index + 12] = 255
        frames.append(np.vstack([index_frame, moving_bar]))
    path = write_video(tmp_path / "a.mp4", frames, **{"flags": "+ildct+ilme", "x264-params": "tff=1"})
    decoded = list(read_frames(create_file_slice(path)))
    assert [frame.time_s for frame in decoded] == pytest.approx(np.arange(12) / 25)
    assert list(map(decode_frame_index, decoded)) == list(range(12))
    for frame in decoded[1:-1]:
        # The mean difference between adjacent rows is 19 before deinterlacing.
        assert np.abs(np.diff(frame.get_pixels()[40:90].astype(int), axis=0)).mean() < 2
