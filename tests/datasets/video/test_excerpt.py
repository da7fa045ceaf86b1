from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from ageline.datasets.video.decoder import VideoDecoder, open_video, read_frames
from ageline.datasets.video.encoder import write_excerpt
from support.videos import (
    create_file_slice,
    create_indexed_frames,
    create_oscillating_frames,
    decode_frame_index,
    write_concatenated_video,
    write_video,
    write_video_with_audio,
)

SPANS = [(1, 2), (5, 7), (11, 12)]


def create_excerpt(path, spans=SPANS, container_format="mp4"):
    output_path = path.with_name("short: it.part")
    assert sum(write_excerpt(create_file_slice(path), spans, output_path, container_format, 2)) == pytest.approx(
        sum(end_s - start_s for start_s, end_s in spans)
    )
    return output_path


@pytest.mark.parametrize("options", [{"g": "1"}, {"g": "20", "x264-params": "open-gop=1:bframes=3"}, {"g": "300"}])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_seek_returns_frame_displayed_at_timestamp(tmp_path, suffix, options):
    path = write_video(tmp_path / f"a.{suffix}", create_indexed_frames(300), preset="veryfast", **options)
    for thread_count in (1, 4):
        indices = np.sort(np.random.default_rng(thread_count).choice(300, 12))
        with open_video(create_file_slice(path)) as container:
            frames = VideoDecoder(container, thread_count).iter_frames_at([*(indices / 25 + 0.01), 12.0])
            assert [decode_frame_index(frame) for frame in frames] == indices.tolist()


@pytest.mark.parametrize(
    ("name", "codec", "sample_rate", "audio_delay_s", "container_format"),
    [("a.mp4", "aac", 44100, 0, "mp4"), ("a.mkv", "flac", 22050, 1.5, "mov"), ("a.ts", "mp2", 48000, 0, "matroska")],
)
def test_audio_and_video_stay_synchronized(tmp_path, name, codec, sample_rate, audio_delay_s, container_format):
    output_path = create_excerpt(
        write_video_with_audio(tmp_path / name, create_indexed_frames(300), codec, sample_rate, audio_delay_s),
        container_format=container_format,
    )
    indices = [decode_frame_index(frame) for frame in read_frames(create_file_slice(output_path))]
    expected_indices = [index for start_s, end_s in SPANS for index in range(25 * start_s, 25 * end_s)]
    assert indices == expected_indices
    with av.open(str(output_path)) as container:
        audio_samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert len(audio_samples) / 48000 == pytest.approx(4, abs=0.05)
    for output_s, source_s in enumerate((1, 5, 6, 11)):
        for offset_s in (0.1, 0.7):
            window = audio_samples[round((output_s + offset_s) * 48000) :][:9600]
            frequency_hz = 5 * np.abs(np.fft.rfft(window)).argmax() if window.std() > 0.01 else None
            assert frequency_hz == (None if source_s + offset_s < audio_delay_s else 300 + 100 * source_s)


def test_rotated_anamorphic_video_keeps_appearance(tmp_path):
    def configure_stream(stream):
        stream.set_display_rotation(90)
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)
        stream.cctx.colorspace = 1

    path = write_video(tmp_path / "a.mp4", create_oscillating_frames(30), configure_stream=configure_stream)
    before, after = (
        next(read_frames(create_file_slice(video_path))).get_pixels()
        for video_path in (path, create_excerpt(path, [(0, 1)]))
    )
    assert before.shape == after.shape == (384, 224, 3)
    assert np.abs(before.astype(int) - after).mean() < 4


@pytest.mark.parametrize(("codec", "pixel_format"), [("png", "rgb24"), ("mjpeg", "yuvj420p"), ("ffv1", "yuv444p10le")])
def test_odd_sizes_and_pixel_formats_preserve_colors(tmp_path, codec, pixel_format):
    frames = [np.full((75, 101, 3), (230, 40, 20), np.uint8)] * 30
    path = write_video(
        tmp_path / "a.avi", frames, codec, configure_stream=lambda stream: setattr(stream.cctx, "pix_fmt", pixel_format)
    )
    assert next(read_frames(create_file_slice(create_excerpt(path, [(0, 1)])))).get_pixels()[30, 30] == pytest.approx(
        (230, 40, 20), abs=5
    )


def test_long_frame_duration_fills_span(tmp_path):
    times_ms = [*range(0, 400, 40), *range(9000, 13000, 40)]
    output_path = create_excerpt(
        write_video(tmp_path / "a.mkv", create_indexed_frames(len(times_ms)), times_ms=times_ms, preset="veryfast")
    )
    assert [decode_frame_index(frame) for frame in read_frames(create_file_slice(output_path))] == [9] * 75 + list(
        range(60, 85)
    )


def test_concatenated_file_keeps_audio_synchronized(tmp_path):
    segment = write_video_with_audio(tmp_path / "a.ts", create_indexed_frames(100), "mp2", 48000).read_bytes()
    offset_segment = write_video_with_audio(
        tmp_path / "b.ts", create_indexed_frames(100), "mp2", 48000, output_ts_offset="600"
    ).read_bytes()
    path = tmp_path / "joined.ts"
    path.write_bytes(segment + segment + offset_segment)
    output_path = create_excerpt(path, [(5, 8), (9.6, 12.6)])
    with av.open(str(output_path)) as container:
        audio_samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    times_and_indices = [
        (frame.time_s, decode_frame_index(frame))
        for frame in read_frames(create_file_slice(output_path))
        if decode_frame_index(frame) % 25 in (3, 19)
    ]
    assert len(times_and_indices) >= 10
    for time_s, frame_index in times_and_indices:
        window = audio_samples[round(time_s * 48000) :][:2400]
        assert 20 * np.abs(np.fft.rfft(window, 2400)).argmax() == 300 + 100 * (frame_index // 25)


@pytest.mark.parametrize(
    ("size", "pixel_aspect", "expected_size"),
    [((90, 160), 1, (100, 180)), ((320, 60), 1, (320, 60)), ((160, 90), 1, (320, 180)), ((160, 180), 2, (320, 180))],
)
def test_resolution_change_preserves_aspect_ratio(tmp_path, size, pixel_aspect, expected_size):
    white_frame = np.full((180, 320, 3), 255, np.uint8)
    path = write_concatenated_video(
        tmp_path / "a.ts", ([white_frame] * 25, 1), ([cv2.resize(white_frame, size)] * 50, pixel_aspect)
    )
    assert next(read_frames(create_file_slice(path), 2)).get_pixels().shape == (size[1], size[0] * pixel_aspect, 3)
    first_mask, *_, last_mask = (
        frame.get_pixels()[..., 0] > 127 for frame in read_frames(create_file_slice(create_excerpt(path, [(0, 3)])))
    )
    assert first_mask.all()
    assert (last_mask[90].sum(), last_mask[:, 160].sum()) == expected_size
    assert (last_mask == last_mask[::-1, ::-1]).all()


def test_damaged_frame_does_not_drop_later_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", create_oscillating_frames(100), g="999")
    with av.open(str(path)) as container:
        damage_offset = [packet.pos for packet in container.demux(video=0)][50]
    data = path.read_bytes()
    path.write_bytes(data[:damage_offset] + b"\xff" * 6 + data[damage_offset + 6 :])
    assert len(list(read_frames(create_file_slice(path)))) == 50
    with open_video(create_file_slice(path)) as container:
        assert [frame.time_s for frame in VideoDecoder(container).iter_frames_at([1, 3, 5])] == [1, 3]
