import av
import numpy as np
import pytest

from ageline.datasets.file_io import FileSlice
from ageline.datasets.video.decoder import read_frames
from ageline.schemas.reasons import Rejected
from support.videos import create_file_slice, create_indexed_frames, decode_frame_index, write_video

B_FRAME_OPTIONS = {"preset": "medium", "x264-params": "keyint=100:scenecut=0:bframes=3:b-adapt=0"}


def read_frame_indices(path, *section):
    return [decode_frame_index(frame) for frame in read_frames(create_file_slice(path), *section)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", B_FRAME_OPTIONS) for suffix in ("mp4", "mkv", "ts", "flv", "avi", "h264")),
        ("open.mp4", B_FRAME_OPTIONS | {"x264-params": B_FRAME_OPTIONS["x264-params"] + ":open-gop=1"}),
        ("a.webm", {"codec": "libvpx-vp9", "deadline": "realtime"}),
        ("xvid.avi", {"codec": "mpeg4", "bf": "2"}),
        ("a.mpg", {"codec": "mpeg2video", "bf": "2"}),
        ("a.wmv", {"codec": "wmv2"}),
    ],
)
def test_section_starts_on_exact_frame_in_any_container(tmp_path, name, options):
    path = write_video(tmp_path / name, create_indexed_frames(320), **options)
    frames = list(read_frames(create_file_slice(path)))
    assert [decode_frame_index(frame) for frame in frames] == list(range(320))
    assert [frame.is_contiguous for frame in frames] == [False] + [True] * 319
    assert [frame.time_s for frame in frames] == pytest.approx(
        np.arange(320) / 25, abs=0.001 if name.endswith("avi") else 0.1
    )
    for start_index in (0, 75, 99, 100, 101, 108, 213):
        assert read_frame_indices(path, frames[start_index].time_s, frames[start_index + 100].time_s) == list(
            range(start_index, start_index + 100)
        )


def test_variable_frame_rate_is_cut_by_time_and_marks_gaps(tmp_path):
    times_ms = np.cumsum([0] + [50] * 40 + [100] * 20 + [33] * 30 + [900] + [40] * 9).tolist()
    path = write_video(tmp_path / "a.mp4", create_indexed_frames(101), times_ms=times_ms)
    frames = list(read_frames(create_file_slice(path)))
    assert [round(1000 * frame.time_s) for frame in frames] == times_ms
    assert [index for index, frame in enumerate(frames) if not frame.is_contiguous] == [0, 91]
    assert read_frame_indices(path, 3, 4.1) == list(range(50, 64))


def test_concatenated_streams_get_continuous_clock_with_break(tmp_path):
    path = write_video(tmp_path / "a.ts", create_indexed_frames(50))
    path.write_bytes(path.read_bytes() * 2)
    frames = list(read_frames(create_file_slice(path)))
    assert np.diff([frame.time_s for frame in frames]).min() > 0
    assert [index for index, frame in enumerate(frames) if not frame.is_contiguous] == [0, 50]
    assert read_frame_indices(path, frames[60].time_s) == list(range(10, 50))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotation_tag_is_applied(tmp_path, quarter_turns, is_mirrored):
    upright = create_indexed_frames(6)[5].copy()
    upright[:8] = 128
    stored = np.rot90(upright[:, ::-1] if is_mirrored else upright, -quarter_turns)
    path = write_video(
        tmp_path / "a.mp4",
        [stored] * 2,
        configure_stream=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored),
    )
    for frame in read_frames(create_file_slice(path)):
        assert (frame.width, frame.height) == (160, 32)
        assert np.abs(frame.get_pixels().astype(int) - upright).mean() < 3


def test_anamorphic_pixels_are_resampled_to_square(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", [frame[:, ::2] for frame in create_indexed_frames(9)], **{"x264-params": "sar=2/1"}
    )
    assert read_frame_indices(path) == list(range(9))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_non_utf8_metadata_is_tolerated(tmp_path, name):
    def set_title(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "Cafe society"

    path = write_video(tmp_path / name, create_indexed_frames(9), configure_stream=set_title)
    assert b"Cafe society" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe society", "Café society".encode("latin-1")))
    assert read_frame_indices(path) == list(range(9))


def test_largest_video_stream_is_selected(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        streams = [container.add_stream("libx264", 25, width=width, height=32) for width in (64, 160, 96)]
        for stream in streams:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(create_indexed_frames(8)[7], "rgb24")) + stream.encode()
            )
    assert [
        (frame.width, decode_frame_index(frame)) for frame in read_frames(create_file_slice(tmp_path / "a.mkv"))
    ] == [(160, 7)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_truncated_video_yields_decodable_frames(tmp_path, name):
    path = write_video(
        tmp_path / name,
        create_indexed_frames(300),
        container_options={"movflags": "faststart"} if "mp4" in name else None,
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    indices = read_frame_indices(path)
    assert 100 < len(indices) < 300
    assert indices == list(range(len(indices)))


def test_frames_that_reference_damaged_frames_are_skipped(tmp_path):
    noise = np.random.default_rng(0).integers(60, size=(90, 32, 160, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", np.array(create_indexed_frames(90)) // 4 * 3 + noise, g="30")
    with av.open(str(path)) as container:
        damage_offset = [packet.pos + packet.size // 2 for packet in container.demux() if packet.size][40]
    data = path.read_bytes()
    path.write_bytes(data[:damage_offset] + bytes(200) + data[damage_offset + 200 :])
    assert read_frame_indices(path) == [*range(40), *range(60, 90)]


def test_video_in_archive_is_read_without_extraction(tmp_path):
    data = write_video(tmp_path / "a.mp4", create_indexed_frames(5)).read_bytes()
    (tmp_path / "ä, b:c").write_bytes(b"before" + data + b"after")
    assert len(list(read_frames(FileSlice(str(tmp_path / "ä, b:c"), 6, len(data), "")))) == 5


@pytest.mark.parametrize("text", ["", "<html>", "ffconcat version 1.0\nfile a.mp4\n"])
def test_non_video_files_are_unreadable_and_not_followed(tmp_path, text):
    write_video(tmp_path / "a.mp4", create_indexed_frames(5))
    (tmp_path / "b.mp4").write_text(text)
    with pytest.raises(Rejected, match="unreadable"):
        read_frame_indices(tmp_path / "b.mp4")
