import cv2
import numpy as np
import pytest
import skimage.data
import torch

from ageline.datasets.faces.crop import crop_face, decode_crop
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.errors import AgelineError
from ageline.schemas.methods.aging import AgingSettings, SynthesisSettings
from ageline.schemas.record import Hint
from ageline.training.aging.directions import FeatureTarget, subtract_age_group_weights, sum_weighted_features
from ageline.training.aging.gallery import create_aging_gallery
from ageline.training.aging.inversion import invert_features, match_color_statistics
from ageline.training.aging.metrics import FlickerMetric, apply_residuals
from ageline.training.aging.network import FeatureNetwork
from ageline.training.aging.student import TemporalSmoother
from ageline.training.aging.tensors import windows_to_tensor
from ageline.training.aging.variants import NeighborVariants
from ageline.training.aging.window import (
    ArrayImage,
    add_residual,
    compute_glasses_score,
    extract_face_window,
    extract_window_from_crop,
    get_face_mask,
)
from support.videos import create_oscillating_frames


@pytest.fixture(scope="module")
def photo_and_face(backend):
    photo = ArrayImage(skimage.data.astronaut())
    return photo, backend.find_labeled_face(photo, Hint())


def test_tight_crop_gives_same_window_without_black_border(photo_and_face, backend):
    photo, face = photo_and_face
    tight_photo = ArrayImage(photo.get_pixels()[80:165, 185:265].copy())
    shifted_face = type(face)(face.box_xyxy, face.landmarks - (185, 80), 1, "")
    crop = crop_face(tight_photo, shifted_face, CropSettings())
    expected_pixels = extract_face_window(photo, face.landmarks, 160).pixels.astype(int)
    for window in (
        extract_face_window(tight_photo, shifted_face.landmarks, 160),
        extract_window_from_crop(decode_crop(crop.jpeg), crop.transform, shifted_face.landmarks, (80, 85), 160),
    ):
        assert np.abs(window.pixels - expected_pixels)[45:125, 40:120].mean() < 4
        assert window.pixels[:8, 60:100].mean() > 100


@pytest.mark.parametrize("size_px", [48, 160, 400])
def test_residual_is_composited_in_position_without_seam(photo_and_face, size_px):
    photo, face = photo_and_face
    window = extract_face_window(photo, face.landmarks, size_px)
    pixels = np.full((512, 512, 3), 100, np.uint8)
    residual = 60 * get_face_mask(size_px) * np.linspace((1, 0, -1), (-1, 1, 0), size_px, dtype=np.float32)
    add_residual(pixels, residual, window.transform)
    assert np.abs(extract_face_window(ArrayImage(pixels), face.landmarks, size_px).pixels - 100.0 - residual).max() < 6
    assert max(np.abs(np.diff(pixels.astype(int), axis=axis)).max() for axis in (0, 1)) < 9
    assert (pixels[220:] == 100).all()


def test_line_across_nose_bridge_raises_glasses_score(photo_and_face):
    photo, face = photo_and_face
    pixels = extract_face_window(photo, face.landmarks, 160).pixels
    pixels_with_line = cv2.line(pixels.copy(), (65, 56), (95, 56), (40, 40, 40), 2)
    assert compute_glasses_score(pixels_with_line) > compute_glasses_score(pixels) + 1


def test_flicker_measures_noise_not_motion_and_smoothing_reduces_it():
    frames = np.stack([frame[20:180, 40:200] for frame in create_oscillating_frames(10)])
    noise = np.random.default_rng(0).normal(0, 4, frames.shape).astype(np.float32)
    flicker = FlickerMetric(frames)
    smoother = TemporalSmoother(0.7)
    smoothed_noise = np.stack([smoother(frame, residual) for frame, residual in zip(frames, noise, strict=True)])
    assert flicker.compute_ratio(0 * noise) == 1
    assert flicker.compute_ratio(0 * noise + 5) == pytest.approx(1, abs=0.02)
    assert 1 < flicker.compute_ratio(smoothed_noise) < 0.6 * flicker.compute_ratio(noise)
    assert np.abs(smoother(255 - frames[-1], 0 * noise[0])).mean() < 0.2 * np.abs(smoothed_noise[-1]).mean()


def test_color_matching_restores_mean_and_deviation():
    faces = torch.rand(2, 3, 8, 8)
    distorted_faces = 0.5 * faces + torch.tensor([0.1, 0.4]).view(2, 1, 1, 1)
    assert match_color_statistics(distorted_faces, faces) == pytest.approx(faces, abs=1e-5)


@pytest.mark.parametrize("use_paper_preset", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inversion_moves_features_toward_target(synthetic_data, tmp_path, use_paper_preset):
    gallery = synthetic_data.gallery
    clip = synthetic_data.clips[1]
    if use_paper_preset:
        overrides = SynthesisSettings(pretrained=False, input_px=48, steps=8, neighbours=6, smoothness=1, strength=0.5)
        settings = AgingSettings(preset="Paper", synthesis=overrides).apply_preset()
        assert settings.synthesis.solver == "lbfgs"
        assert settings.synthesis.steps == 8
        assert settings.policy.hidden == (4096, 2048)
        gallery = create_aging_gallery(
            synthetic_data.photo_reader, settings.synthesis, FaceSettings(backend="supplied"), tmp_path, "cpu"
        )
        assert gallery.network.layer_sizes == [256 * 12**2, 512 * 6**2, 512 * 3**2]  # conv3_1, conv4_1 and conv5_1
    windows = np.stack([window.pixels for window in clip.windows[:2]])
    weights = NeighborVariants(gallery, clip, 25).compute_baseline_weights()["independent"][:2]
    directions = sum_weighted_features(gallery, subtract_age_group_weights(weights))
    target = FeatureTarget(
        gallery, windows_to_tensor(windows, "cpu"), directions, torch.full((2,), 25), gallery.settings.strength
    )
    residuals = invert_features(gallery, windows, directions, 25)
    initial_distances = target.compute_squared_distances(windows_to_tensor(windows, "cpu"))
    final_distances = target.compute_squared_distances(windows_to_tensor(apply_residuals(windows, residuals), "cpu"))
    assert initial_distances == pytest.approx(gallery.settings.strength**2, rel=0.03)
    assert (final_distances < 0.97 * initial_distances).all()
    assert (residuals == invert_features(gallery, windows, directions, 25)).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network": "vgg91"}, "no network"),
        ({}, "cannot compute"),
        ({"layers": ("layer1", "layer2", "fc")}, "feature map"),
    ],
)
def test_invalid_network_or_layer_is_reported(overrides, message):
    with pytest.raises(AgelineError, match=message):
        FeatureNetwork(SynthesisSettings(**{"network": "resnet18", "pretrained": False} | overrides), "cpu")
