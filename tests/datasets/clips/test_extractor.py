"""Face tracking and clip extraction, tested with the real detector."""

import json
import math

import cv2
import numpy as np
import pytest

from ageline.datasets.clips import extractor
from ageline.datasets.clips.extractor import ClipExtractor, ClipJob
from ageline.datasets.clips.motion import FaceView
from ageline.datasets.faces.aligner import PhotoAligner
from ageline.datasets.faces.crop import decode_crop
from ageline.datasets.faces.geometry import transform_points
from ageline.datasets.image import Photo
from ageline.datasets.video.decoder import read_frames
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import parse_params
from ageline.schemas.reasons import Rejected
from ageline.schemas.record import Hint
from support.paths import REAL_DATA_DIRECTORY, needs_real_data
from support.videos import (
    create_file_slice,
    create_oscillating_frames,
    create_shifted_frames,
    load_speech_frames,
    write_video,
)
from support.web import encode_rgb_jpeg

GRAY_FRAME = np.full((224, 256, 3), 90, np.uint8)


@pytest.fixture(scope="module")
def extract_clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cut")

    def extract_from_video(video, settings=None, **job_options):
        """Return the clips or the reject reason. `video` is a path or a list of frames."""
        params = parse_params({"clips": settings or {}})
        clip_extractor = ClipExtractor(
            PhotoAligner(params.faces, params.crop, directory, "cpu"), params.clips, params.clean
        )
        path = write_video(directory / "video.mp4", video) if isinstance(video, list) else video
        job = ClipJob(create_file_slice(path), **job_options)
        cache = clip_extractor.open_cache()
        clip_extractor.extract_batch([job], cache.directory)
        cache.refresh()
        outcome = cache.get_outcome(job.id)
        return outcome.reason if isinstance(outcome, Rejected) else outcome

    return extract_from_video


def list_start_indices(clips):
    return [round(25 * clip.start_s) for clip in clips]


def read_timeline(clip):
    return {name: np.array(values) for name, values in json.loads(clip.timeline.read()).items()}


def compute_embedding(backend, pixels):
    photo = Photo(encode_rgb_jpeg(pixels))
    return backend.compute_embeddings(
        FaceView.from_landmarks(photo, backend.find_labeled_face(photo, Hint()).landmarks).pixels[None]
    )[0]


@pytest.mark.parametrize(("track_length", "expected"), [(199, "no_face"), (200, [67]), (401, [67, 267])])
def test_track_yields_maximum_number_of_whole_clips(extract_clips, track_length, expected):
    clips = extract_clips(
        [GRAY_FRAME] * 67 + create_oscillating_frames(track_length) + [GRAY_FRAME] * 5, {"per_video": 3}
    )
    assert (clips if track_length < 200 else list_start_indices(clips)) == expected
    for clip in clips if track_length >= 200 else ():
        assert (len(clip.frames), clip.fps) == (200, 25)
        assert read_timeline(clip)["times_s"] == pytest.approx(clip.start_s + np.arange(200) / 25)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 8))])
def test_only_long_enough_segment_is_found_exactly(extract_clips, seed):
    rng = np.random.default_rng(seed)
    frames = []
    start_indices = []
    face_frames = create_oscillating_frames(60)
    for segment_index in range(5):
        frames += [GRAY_FRAME] * rng.integers(3, 70)
        start_indices.append(len(frames))
        frames += face_frames[: 60 if segment_index == seed % 5 else rng.integers(3, 60)]
    assert list_start_indices(extract_clips(frames, {"frames": 60, "per_video": 5})) == [start_indices[seed % 5]]


@pytest.mark.parametrize("start_index", [0, 30, 31, 32, 57])
def test_three_frame_second_face_or_cutaway_is_detected(extract_clips, start_index):
    wide_frames = [np.hstack([frame, GRAY_FRAME]) for frame in create_oscillating_frames(60)]
    assert list_start_indices(extract_clips(wide_frames, {"frames": 60})) == [0]
    second_face = cv2.copyMakeBorder(
        cv2.resize(wide_frames[0][:, :256], (192, 168)), 28, 28, 32, 32, cv2.BORDER_REPLICATE
    )
    two_face_frames = [np.hstack([frame[:, :256], second_face]) for frame in wide_frames[start_index : start_index + 3]]
    assert (
        extract_clips(wide_frames[:start_index] + two_face_frames + wide_frames[start_index + 3 :], {"frames": 60})
        == "several_faces"
    )
    cutaway_frames = [
        cv2.resize(frame[15:-15, 20:-40], (512, 224)) for frame in wide_frames[start_index : start_index + 3]
    ]
    assert (
        extract_clips(wide_frames[:start_index] + cutaway_frames + wide_frames[start_index + 3 :], {"frames": 60})
        == "scene_cut"
    )


def test_clip_never_spans_timestamp_gap(extract_clips, tmp_path):
    path = write_video(
        tmp_path / "a.mp4",
        create_oscillating_frames(80),
        times_ms=[40 * index + 2000 * (index >= 40) for index in range(80)],
    )
    assert extract_clips(path, {"frames": 60}) == "scene_cut"


def test_high_quality_segment_is_preferred_over_earlier_segment(extract_clips):
    small_face_frames = [
        cv2.copyMakeBorder(cv2.resize(frame, (96, 84)), 70, 70, 80, 80, cv2.BORDER_CONSTANT)
        for frame in create_oscillating_frames(70)
    ]
    assert list_start_indices(extract_clips(small_face_frames + create_oscillating_frames(200), {"frames": 60})) == [70]
    assert len(extract_clips(small_face_frames, {"frames": 60})) == 1


def test_clip_stays_within_requested_section(extract_clips):
    assert list_start_indices(
        extract_clips(create_oscillating_frames(150), {"frames": 60}, start_s=2, end_s=math.inf)
    ) == [50]
    assert extract_clips(create_oscillating_frames(150), {"frames": 60}, start_s=2, end_s=4) == "too_short"


def test_crops_follow_sudden_motion_without_lag(extract_clips):
    shifts = np.array(
        [(10 * np.sin(index / 2), 0) for index in range(30)] + [(index % 2 * 6, index % 3 * 3) for index in range(30)]
    )
    (clip,) = extract_clips(create_shifted_frames(shifts), {"frames": 60})
    points = read_timeline(clip)["landmarks_xy"].reshape(60, 5, 2) - shifts[:, None]
    assert np.abs(points - points.mean(axis=0)).max() < 2.2
    assert np.abs(np.diff(points[:30], axis=0)).mean() < 0.25


def test_frame_crop_matches_recorded_transform(extract_clips, tmp_path):
    path = write_video(tmp_path / "a.mp4", create_oscillating_frames(60))
    (clip,) = extract_clips(path, {"frames": 60})
    timeline = read_timeline(clip)
    for frame, stored_crop, matrix in zip(
        read_frames(create_file_slice(path)), clip.frames, timeline["transforms"], strict=True
    ):
        expected_crop = cv2.warpAffine(frame.get_pixels(), matrix.reshape(2, 3), (224, 224))
        assert np.abs(expected_crop.astype(int) - decode_crop(stored_crop.read())).mean() < 2.5
    eye_positions = [
        transform_points(matrix.reshape(2, 3), points.reshape(5, 2))[:2]
        for matrix, points in zip(*list(timeline.values())[1:], strict=True)
    ]
    assert np.std(eye_positions, axis=0).max() < 1


@pytest.mark.parametrize(("scale", "padding_px", "decode_count"), [(1, 0, 1), (5, 0, 1), (2, 400, 2)])
def test_buffered_frames_match_second_decode(extract_clips, monkeypatch, scale, padding_px, decode_count):
    """The cases: a small frame, a large frame with a large face, and a large frame that is needed at full size."""
    frames = (cv2.resize(frame, None, fx=scale, fy=scale) for frame in [GRAY_FRAME] * 9 + create_oscillating_frames(40))
    frames = [np.pad(frame, ((0, 0), (padding_px, padding_px), (0, 0))) for frame in frames]
    read_calls = []

    def extract_crop_hashes():
        return [crop.sha256 for clip in extract_clips(frames, {"frames": 30}) for crop in clip.frames]

    monkeypatch.setattr(extractor, "read_frames", lambda *args: read_calls.append(args) or read_frames(*args))
    buffered_hashes = extract_crop_hashes()
    assert len(read_calls) == decode_count
    monkeypatch.setattr(extractor, "MAX_CACHED_FRAME_PIXELS", 0)
    assert extract_crop_hashes() == buffered_hashes
    assert len(set(buffered_hashes)) == 30
    assert len(read_calls) == decode_count + 2


def test_video_modified_during_extraction_is_not_cached(tmp_path):
    video = create_file_slice(write_video(tmp_path / "a.mp4", create_oscillating_frames(5)))
    params = parse_params({})
    write_video(tmp_path / "a.mp4", create_oscillating_frames(6))
    with pytest.raises(AgelineError, match="changed during the build"):
        ClipExtractor(
            PhotoAligner(params.faces, params.crop, tmp_path, "cpu"), params.clips, params.clean
        ).extract_batch([ClipJob(video)], tmp_path)


def test_still_image_is_rejected_as_search_result(extract_clips):
    assert extract_clips(create_oscillating_frames(60), {"frames": 60}, require_motion=True) == "still_picture"


@needs_real_data
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *(("cuts_and_audience", "several_faces"), ("no_face", "no_face"), ("one_face_then_two", "several_faces")),
        *(("rotated", "too_short"), ("several_streams", "no_face"), ("variable_rate", "too_short")),
    ],
)
def test_unusable_videos_get_expected_reasons(extract_clips, name, reason):
    assert extract_clips(REAL_DATA_DIRECTORY / f"awkward-videos/{name}.mp4") == reason


@needs_real_data
def test_clip_never_spans_scene_cut(extract_clips):
    first_frames = load_speech_frames("Noem")
    second_frames = load_speech_frames("Obama_clip3")
    assert extract_clips(first_frames[:120] + second_frames[:120]) == "scene_cut"
    assert extract_clips(second_frames[:120] + second_frames[400:520]) == "scene_cut"
    assert (
        extract_clips(second_frames[:120] + load_speech_frames("Obama_clip1")[:3] + second_frames[123:240])
        == "scene_cut"
    )
    dissolve_frames = [
        cv2.addWeighted(first_frames[index], 1 - weight, second_frames[index], weight, 0)
        for index, weight in enumerate(np.clip((np.arange(240) - 100) / 40, 0, 1))
    ]
    assert isinstance(extract_clips(dissolve_frames), str)


@needs_real_data
def test_low_quality_keyframes_are_not_scene_cuts(extract_clips, tmp_path):
    assert list_start_indices(
        extract_clips(
            write_video(tmp_path / "a.mp4", load_speech_frames("reagan")[:200], crf="34", g="48", preset="veryfast")
        )
    ) == [0]


@needs_real_data
def test_reference_photo_selects_matching_person(extract_clips, backend):
    host_frames = load_speech_frames("Noem")[:230]
    guest_frames = load_speech_frames("Obama_clip3")[:210]
    reference_embeddings = (compute_embedding(backend, load_speech_frames("Obama_clip1")[0]),)
    assert list_start_indices(
        extract_clips(host_frames + guest_frames, reference_embeddings=reference_embeddings, require_motion=True)
    ) == [230]
    assert extract_clips(host_frames, reference_embeddings=reference_embeddings) == "wrong_person"


@needs_real_data
@pytest.mark.parametrize("name", ["reagan_clip1", "uncrop_Obama"])
def test_landmark_jitter_is_at_most_half_of_detection_jitter(extract_clips, backend, name):
    path = REAL_DATA_DIRECTORY / f"clips/{name}.mp4"
    (clip,) = extract_clips(path)
    frames = read_frames(create_file_slice(path), clip.start_s)
    detected_landmarks = np.array(
        [backend.find_labeled_face(next(frames), Hint()).landmarks.ravel() for _ in range(200)]
    )
    smoothed_landmarks = read_timeline(clip)["landmarks_xy"]
    assert np.diff(smoothed_landmarks, 2, axis=0).std() < np.diff(detected_landmarks, 2, axis=0).std() / 2
    distances = [
        np.abs(smoothed_landmarks[2:-2] - detected_landmarks[2 + lag : 198 + lag]).mean() for lag in (-1, 0, 1)
    ]
    assert np.argmin(distances) == 1


@pytest.mark.parametrize("noise_level", [0, 4])
def test_repeated_image_is_still_picture(extract_clips, noise_level):
    noise = np.random.default_rng(0).normal(0, noise_level, (30, 224, 256, 1))
    frames = list((create_shifted_frames([(0, 0)])[0] + noise).clip(0, 255).astype(np.uint8))
    assert extract_clips(frames, {"frames": 25}) == "still_picture"


def test_sideways_video_without_rotation_tag_gives_upright_clip(extract_clips):
    (upright_clip,) = extract_clips(create_oscillating_frames(30), {"frames": 25})
    (sideways_clip,) = extract_clips([np.rot90(frame) for frame in create_oscillating_frames(30)], {"frames": 25})
    assert upright_clip.embedding @ sideways_clip.embedding > 0.95
