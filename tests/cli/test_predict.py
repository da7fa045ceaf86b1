"""Tests of `ageline predict` with the real detector. The model is trained on gray squares: its ages are arbitrary."""

import json
import sys

import cv2
import numpy as np
import pytest

from ageline.schemas.params import parse_params
from ageline.schemas.workspace import Workspace
from ageline.training.stages import run_stage
from support.commands import run_command
from support.files import write_files
from support.paths import needs_real_data
from support.samples import create_sample_record, write_dataset
from support.videos import create_oscillating_frames, load_speech_frames, write_video
from support.web import encode_rgb_jpeg


@pytest.fixture(scope="module")
def workspace_root(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("predict"))
    workspace.params_path.write_text("")
    write_dataset(workspace.dataset_directory, [create_sample_record(index) for index in range(40)])
    run_stage(workspace, parse_params({"dldl": {"epochs": 1, "hidden": 8, "layers": [[0.1, 1]]}}), "dldl", "train")
    return workspace.root


def test_predict_expands_directory_to_photos_and_videos(workspace_root):
    (photo,) = create_oscillating_frames(1)
    files = {
        "b/A.JPG": encode_rgb_jpeg(photo),
        "b/._A.JPG": b"x",
        "notes.txt": b"x",
        "cut.mp4": b"x",
        "empty/a.txt": b"x",
    }
    write_files(workspace_root / "in", files)
    write_video(workspace_root / "in/a.mov", [photo * 0] * 25 + create_oscillating_frames(50))
    output = run_command(
        workspace_root, "sh", "-c", "ageline predict --json in in/empty 2>errors.txt", expect_failure=True
    )
    video_result, photo_result, corrupt_video_result, empty_directory_result = json.loads(output)
    assert [face["times_s"] for face in video_result["faces"]] == [[1.0, 1.52, 2.0, 2.52]]
    assert (photo_result["file"], len(photo_result["faces"])) == ("in/b/A.JPG", 1)
    assert "not in a supported video format" in corrupt_video_result["error"]
    assert "no photos or videos" in empty_directory_result["error"]
    assert "1.0 to 2.5 s" in run_command(workspace_root, "ageline", "predict", "in/a.mov")


def test_predict_single_photo_imports_no_heavy_library(workspace_root):
    write_files(workspace_root, {"one.jpg": encode_rgb_jpeg(create_oscillating_frames(1)[0])})
    script = "import sys; from ageline.cli.main import main; main(['predict', 'one.jpg']); print(*sys.modules)"
    imported_modules = run_command(workspace_root, sys.executable, "-P", "-c", script).split()
    assert "openvino" in imported_modules
    assert not {"torch", "pandas", "pyarrow", "av", "scipy"} & set(imported_modules)


@needs_real_data
def test_predict_reports_one_row_per_person_in_video(workspace_root):
    frame_pairs = list(zip(load_speech_frames("Noem")[:50], load_speech_frames("reagan")[:50], strict=True))
    frames = [np.hstack(pair if index < 25 else pair[::-1]) for index, pair in enumerate(frame_pairs)]
    write_video(workspace_root / "two.mp4", frames)
    (result,) = json.loads(run_command(workspace_root, "ageline", "predict", "--json", "two.mp4"))
    assert [len(face["times_s"]) for face in result["faces"]] == [4, 4]


def test_face_failing_quality_rules_gets_no_age(workspace_root):
    photo = create_oscillating_frames(1)[0]
    photos_by_reject_reason = {"too_small": cv2.resize(photo, None, fx=0.15, fy=0.15), "underexposed": photo // 16}
    files = {f"{reason}.jpg": encode_rgb_jpeg(pixels) for reason, pixels in photos_by_reject_reason.items()}
    write_files(workspace_root / "poor", files)
    results = json.loads(run_command(workspace_root, "ageline", "predict", "--json", "poor"))
    assert [(face["age"], face["reason"]) for result in results for face in result["faces"]] == [
        (None, reason) for reason in photos_by_reject_reason
    ]
    assert run_command(workspace_root, "ageline", "predict", "poor/too_small.jpg").split()[-6:-4] == ["-", "too_small"]
