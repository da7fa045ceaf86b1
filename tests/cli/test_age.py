"""Tests of `ageline age`, with a student network that only brightens, so that edited pixels are measurable."""

import contextlib
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image

from ageline.cli.main import main
from ageline.datasets.video.decoder import read_frames
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.methods.aging import AgingSettings, SynthesisSettings
from ageline.schemas.record import Hint
from ageline.training.aging.export import IPTC_DIGITAL_SOURCE_TYPE
from ageline.training.aging.model import STUDENT_WEIGHTS_KEY, AgingMetadata
from ageline.training.aging.student import StudentNetwork
from ageline.training.model_io import save_model
from ageline.training.torch_runtime import export_weights
from support.files import read_directory_files
from support.paths import needs_real_data
from support.videos import (
    create_file_slice,
    create_oscillating_frames,
    load_speech_frames,
    write_concatenated_video,
    write_video,
    write_video_with_audio,
)

FACELESS_FRAME = np.ascontiguousarray(skimage.data.astronaut()[280:504, 200:456])


@pytest.fixture(scope="module")
def run_age(tmp_path_factory):
    root = tmp_path_factory.mktemp("workspace")
    weights = export_weights(StudentNetwork(64))
    (root / "params.yaml").write_text("sources: {}\n")
    settings = AgingSettings(synthesis=SynthesisSettings(input_px=64))
    metadata = AgingMetadata(crop=CropSettings(), faces=FaceSettings(), settings=settings, ages=(5, 85), gallery="")
    save_model(root / "models/aging", metadata, {STUDENT_WEIGHTS_KEY: weights | {"last.bias": np.ones(12, np.float32)}})

    def run_age(input_path, output_name, *options, expected_status=0):
        output_path = input_path.with_name(output_name)
        with contextlib.chdir(root):
            exit_status = main(["age", str(input_path), "--from", "30", "--to", "55", "-o", str(output_path), *options])
        assert exit_status == expected_status
        return output_path

    return run_age


def read_video_pixels(path):
    return np.stack([frame.get_pixels() for frame in read_frames(create_file_slice(path))]).astype(int)


def measure_nose_brightening(before, after, face):
    x, y = face.landmarks[2].astype(int)
    return (after - before)[..., y - 8 : y + 8, x - 8 : x + 8, :].mean(axis=(-3, -2, -1))


def read_audio_frames(path):
    with av.open(str(path)) as container:
        return [(round(frame.time, 2), frame.to_ndarray()[0]) for frame in container.decode(audio=0)]


def test_age_edits_each_face_only_while_visible(run_age, backend, tmp_path):
    is_face_visible = np.array([0] * 7 + [1] * 31 + [0] * 2 + [1] * 4 + [0] * 3, bool)
    face_frames = create_oscillating_frames(len(is_face_visible))
    frames = [
        frame if is_visible else FACELESS_FRAME for is_visible, frame in zip(is_face_visible, face_frames, strict=True)
    ]
    input_path = write_video_with_audio(tmp_path / "$a é.mp4", frames)
    output_path = run_age(input_path, "b: c.MP4")
    before = read_video_pixels(input_path)
    after = read_video_pixels(output_path)
    face = backend.find_labeled_face(list(read_frames(create_file_slice(input_path)))[10], Hint())
    brightening = measure_nose_brightening(before, after, face)
    assert (brightening[is_face_visible] > 10).all() and np.ptp(brightening[is_face_visible]) < 5
    assert np.abs(brightening[~is_face_visible]).max() < 1
    assert np.abs(after - before)[:, 200:].mean() < 2.5
    audio_frame_pairs = zip(read_audio_frames(output_path), read_audio_frames(input_path), strict=True)
    for (time_s, samples), (expected_time_s, expected_samples) in audio_frame_pairs:
        assert time_s == expected_time_s and (samples == expected_samples).all()
    with av.open(str(output_path)) as container:
        assert IPTC_DIGITAL_SOURCE_TYPE in container.metadata["comment"]


def test_age_edits_face_that_appears_between_detections(run_age, tmp_path):
    frames = [np.hstack([np.full((224, 256, 3), 150, np.uint8)] * 4) for _ in range(20)]
    for frame_index, face_frame in enumerate(create_oscillating_frames(14), 2):
        frames[frame_index][:, 60 * (frame_index > 3) :][:, :256] = face_frame
    input_path = write_video(tmp_path / "a.mp4", frames)
    change = read_video_pixels(run_age(input_path, "b.mp4")) - read_video_pixels(input_path)
    changed_pixel_counts = (change.mean(axis=3) > 10).sum(axis=(1, 2))
    assert (changed_pixel_counts > 2000).tolist() == [False] * 2 + [True] * 14 + [False] * 4


@needs_real_data
def test_dissolve_splits_track_between_two_people(run_age, tmp_path, capsys):
    blend_weights = np.linspace(-0.5, 3, 40).clip(0, 1)
    frames = [
        cv2.addWeighted(first_frame, 1 - weight, second_frame, weight, 0)
        for weight, first_frame, second_frame in zip(
            blend_weights, load_speech_frames("Noem"), load_speech_frames("reagan"), strict=False
        )
    ]
    run_age(write_video(tmp_path / "a.mp4", frames), "b.mp4")
    assert "Aged 2 people" in capsys.readouterr().out


def test_age_copies_every_audio_stream(run_age, tmp_path):
    input_path = tmp_path / "a.mkv"
    with av.open(str(input_path), "w") as container:
        video_stream = container.add_stream("libx264", 25, width=256, height=224)
        audio_streams = [container.add_stream(codec, 48000, layout="mono") for codec in ("flac", "ac3")]
        video_frame = av.VideoFrame.from_ndarray(create_oscillating_frames(1)[0], "rgb24")
        container.mux([*video_stream.encode(video_frame), *video_stream.encode()])
        for audio_stream in audio_streams:
            audio_frame = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.float32), "fltp", "mono")
            audio_frame.sample_rate = 48000
            audio_frame.pts = 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode()])
    for output_name, expected_codecs in (("b.mp4", ["aac", "ac3"]), ("b.mkv", ["flac", "ac3"])):
        with av.open(str(run_age(input_path, output_name))) as container:
            assert [audio_stream.cctx.name for audio_stream in container.streams.audio] == expected_codecs


def test_second_face_is_tracked_back_to_first_frame(run_age, backend, tmp_path, capsys):
    small_frames = [np.ascontiguousarray(frame[::2, ::-2]) for frame in create_oscillating_frames(20)]
    frames = [np.hstack([frame, np.full((224, 700, 3), 150, np.uint8)]) for frame in create_oscillating_frames(20)]
    for frame, small_frame in list(zip(frames, small_frames, strict=True))[9:]:
        frame[50:162, 600:728] = small_frame
    input_path = write_video(tmp_path / "a.mkv", frames)
    before = read_video_pixels(input_path)
    after = read_video_pixels(run_age(input_path, "b.mkv"))
    first_face, second_face = backend.find_all_faces(list(read_frames(create_file_slice(input_path)))[12], Hint())
    assert (measure_nose_brightening(before, after, first_face) > 10).all()
    assert (measure_nose_brightening(before, after, second_face) > 5).tolist() == [False] * 9 + [True] * 11
    assert "Aged 2 people" in capsys.readouterr().out


@pytest.mark.parametrize(("quarter_turns", "is_mirrored"), [(1, False), (2, False), (3, True)])
def test_age_edits_face_in_rotated_anamorphic_video(run_age, backend, tmp_path, quarter_turns, is_mirrored):
    def configure_stream(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)
        stream.cctx.sample_aspect_ratio = Fraction(5, 4)

    stored_frames = [np.rot90(frame[:, 30:], -quarter_turns)[:222, :222] for frame in create_oscillating_frames(3)]
    input_path = write_video(tmp_path / "a.mov", stored_frames, configure_stream=configure_stream)
    before = read_video_pixels(input_path)[0]
    after = read_video_pixels(run_age(input_path, "b.mov"))[0]
    box = backend.find_labeled_face(next(read_frames(create_file_slice(input_path))), Hint()).box_xyxy
    changed_y, changed_x = np.nonzero((after - before).mean(axis=2) > 8)
    assert (np.median(changed_x), np.median(changed_y)) == pytest.approx((box[:2] + box[2:]) / 2, abs=12)


def test_age_edits_face_after_aspect_ratio_change(run_age, backend, tmp_path):
    wide_frames = [np.hstack([frame, FACELESS_FRAME]) for frame in create_oscillating_frames(8)]
    narrow_frames = [frame[:, :192] for frame in create_oscillating_frames(8)]
    input_path = write_concatenated_video(tmp_path / "a.ts", (wide_frames, 1), (narrow_frames, 1))
    *_, last_frame = read_frames(create_file_slice(input_path))
    before = np.pad(last_frame.get_pixels(), ((0, 0), (160, 160), (0, 0)))
    after = read_video_pixels(run_age(input_path, "b.mp4"))[-1]
    box = backend.find_labeled_face(last_frame, Hint()).box_xyxy
    changed_y, changed_x = np.nonzero((after - before).mean(axis=2) > 8)
    assert (np.median(changed_x) - 160, np.median(changed_y)) == pytest.approx((box[:2] + box[2:]) / 2, abs=12)
    assert after[:, :156].max() < 8


@pytest.mark.parametrize("output_name", ["b.mp4", "b.mkv"])
def test_age_preserves_variable_frame_times(run_age, tmp_path, output_name):
    frame_times_ms = [0, 33, 70, 500, 517, 2000, 2040]
    output_path = run_age(
        write_video(tmp_path / "a.mkv", create_oscillating_frames(7), times_ms=frame_times_ms), output_name
    )
    assert [round(1000 * frame.time_s) for frame in read_frames(create_file_slice(output_path))] == frame_times_ms
    with av.open(str(output_path)) as container:
        assert container.duration / 1000 > frame_times_ms[-1]


@pytest.mark.parametrize(
    ("input_name", "codec", "audio_delay_s"),
    [("a.ts", "mp2", 0), ("a.mkv", "flac", 0.6), ("a.avi", "pcm_s16le", 0), ("a.mov", "pcm_mulaw", 0)],
)
def test_reencoded_audio_keeps_timing(run_age, tmp_path, input_name, codec, audio_delay_s):
    input_path = write_video_with_audio(
        tmp_path / input_name, create_oscillating_frames(10) * 5, codec, 48000, audio_delay_s
    )
    output_path = run_age(input_path, "b.mkv" if input_name == "a.mov" else "b.mp4")
    waveform = np.concatenate([samples for _, samples in read_audio_frames(output_path)])
    assert len(waveform) / 48000 == pytest.approx(2, abs=0.06)
    windows = (waveform[round(start_s * 48000) :][:9600] for start_s in (0.2, 0.75, 1.05))
    frequencies_hz = [5 * np.abs(np.fft.rfft(window)).argmax() if window.std() > 0.01 else 0 for window in windows]
    assert frequencies_hz == [0 if audio_delay_s else 300, 300, 400]


@pytest.mark.parametrize("output_name", ["b.png", "b.jpg", "b.webp"])
def test_aged_photo_is_upright_marked_and_without_original_exif(run_age, tmp_path, output_name):
    upright_pixels = create_oscillating_frames(1)[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "secret"
    input_path = tmp_path / "a.png"
    Image.fromarray(np.rot90(upright_pixels)).save(input_path, exif=exif)
    output_path = run_age(input_path, output_name)
    with Image.open(output_path) as image:
        change = np.asarray(image).astype(int) - upright_pixels
        assert "Synthetic" in image.getexif()[ExifTags.Base.ImageDescription]
    assert change[100:120, 115:135].mean() > 10
    assert np.abs(change[200:]).mean() <= (0 if output_name == "b.png" else 4)
    assert IPTC_DIGITAL_SOURCE_TYPE.encode() in output_path.read_bytes() and b"secret" not in output_path.read_bytes()


def test_age_preserves_alpha_channel(run_age, tmp_path):
    rgba_pixels = np.dstack([create_oscillating_frames(1)[0], np.full((224, 256), 255, np.uint8)])
    rgba_pixels[:, :20, 3] = 0
    rgba_pixels[:, 20:30, 3] = 128
    rgba_pixels[:, 100:, 3] = 254
    input_path = tmp_path / "a.png"
    Image.fromarray(rgba_pixels).save(input_path)
    with Image.open(run_age(input_path, "b.png")) as image:
        assert (np.asarray(image)[:, :40] == rgba_pixels[:, :40]).all()
        assert (np.asarray(image).astype(int) - rgba_pixels)[100:120, 115:135, :3].mean() > 10


def test_age_reports_bad_input_without_overwriting(run_age, tmp_path, capsys):
    video_path = write_video(tmp_path / "a.mp4", create_oscillating_frames(2))
    faceless_video_path = write_video(tmp_path / "empty.mp4", [FACELESS_FRAME] * 2)
    faceless_photo_path = tmp_path / "a.png"
    Image.fromarray(FACELESS_FRAME).save(faceless_photo_path)
    gif_path = tmp_path / "a.gif"
    Image.fromarray(create_oscillating_frames(1)[0]).save(gif_path, append_images=[Image.fromarray(FACELESS_FRAME)])
    text_path = tmp_path / "text.mp4"
    text_path.write_text("words")
    original_files = read_directory_files(tmp_path)
    for arguments, message in (
        ((video_path, "empty.mp4"), "--overwrite"),
        ((video_path, "a.mp4", "--overwrite"), "the input itself"),
        ((video_path, "b.png"), "must end in"),
        ((video_path, "b.mp4", "--to", "100"), "5 to 85"),
        ((video_path, "b.mp4", "--gender", "Male"), "requires --exact"),
        ((video_path, "b.mp4", "--exact"), "no finished data set"),
        ((faceless_video_path, "a.mp4", "--overwrite"), "no face"),
        ((faceless_photo_path, "b.png"), "no face"),
        ((gif_path, "b.png"), "animated"),
        ((text_path, "b.mp4"), "not in a supported video format"),
        ((tmp_path / "none.png", "b.png"), "does not exist"),
    ):
        run_age(*arguments, expected_status=1)
        assert message in capsys.readouterr().err
    assert read_directory_files(tmp_path) == original_files


def test_from_age_outside_training_range_is_refused(run_age, tmp_path, capsys):
    Image.fromarray(create_oscillating_frames(1)[0]).save(tmp_path / "in.png")
    assert not run_age(tmp_path / "in.png", "out.png", "--from", "100", expected_status=1).exists()
    assert "cover the ages 5 to 85, but --from is 100" in capsys.readouterr().err


def test_upside_down_face_is_aged_like_upright_one(run_age, tmp_path):
    changes = []
    for quarter_turns in (0, 2):
        pixels = np.rot90(create_oscillating_frames(1)[0], quarter_turns)
        Image.fromarray(pixels).save(tmp_path / "in.png")
        aged_pixels = np.asarray(Image.open(run_age(tmp_path / "in.png", f"{quarter_turns}.png")), int)
        changes.append(np.rot90(aged_pixels - pixels, quarter_turns))
    assert np.corrcoef(changes[0].ravel(), changes[1].ravel())[0, 1] > 0.98
