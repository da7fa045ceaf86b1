"""Each cache version must keep producing the outputs that were recorded for it.

After a change that alters an output, increment the version that the failure names, and record the new outputs:

    pytest tests/golden --record-golden
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from ageline.datasets.cache import create_entry_id
from ageline.datasets.clips.extractor import CLIP_CACHE_VERSION, ClipExtractor, ClipJob
from ageline.datasets.faces.aligner import CROP_CACHE_VERSION, PhotoAligner
from ageline.datasets.faces.backend import load_backend
from ageline.datasets.faces.crop import decode_crop, encode_crop
from ageline.datasets.hardware import describe_platform
from ageline.datasets.shards.views import Viewer
from ageline.datasets.summaries.frame_sampling import FRAME_CACHE_VERSION, open_frame_cache, save_sampled_frames
from ageline.schemas.build_settings import CleanSettings, ClipSettings, CropSettings, FaceSettings
from ageline.schemas.methods.aging import SynthesisSettings
from ageline.schemas.methods.dldl import DldlSettings
from ageline.schemas.reasons import Rejected
from ageline.schemas.record import Hint
from ageline.training.aging.data import StoredFace
from ageline.training.aging.gallery import DESCRIPTOR_CACHE_VERSION
from ageline.training.aging.network import FeatureNetwork
from ageline.training.backbone import Backbone
from ageline.training.dsn.data import ENCODER_CACHE_VERSION, FrameEncoder
from ageline.training.features import FEATURE_CACHE_VERSION, FeatureExtractor
from support.photos import load_astronaut_image
from support.videos import create_file_slice, create_oscillating_frames, write_video

NETWORK = "resnet18.a1_in1k"
LANDMARKS_XY = (203, 101, 247, 103, 224, 126, 204, 142, 243, 143)
CROP_SETTINGS = CropSettings()


class Tolerance(NamedTuple):
    """The largest relative error. Other processors round differently, some of them to bfloat16."""

    same_platform: float
    other_platform: float


GEOMETRY_TOLERANCE = Tolerance(0.001, 0.03)
PIXEL_TOLERANCE = Tolerance(0.005, 0.1)
NETWORK_TOLERANCE = Tolerance(0.03, 0.4)
TOLERANCES = {"geometry": GEOMETRY_TOLERANCE, "quality": PIXEL_TOLERANCE, "pixels": PIXEL_TOLERANCE}


def project(values):
    """Return a random projection to 24 numbers, which approximately preserves relative distances."""
    values = np.ravel(values).astype(float)
    return np.random.default_rng(0).choice((-1, 1), (24, len(values))) @ values / len(values) ** 0.5


def summarize_face(name, face):
    if isinstance(face, Rejected):
        return {f"{name} rejected": str(face.reason)}
    measurements = face.measurements
    return {
        f"{name} geometry": [*measurements.box_xyxy, *measurements.landmarks_xy, *measurements.transform],
        f"{name} quality": [measurements.det_score, measurements.sharpness, measurements.luminance / 255],
        f"{name} pixels": project(decode_crop(face.crop.read())),
        f"{name} embedding": project(face.embedding),
    }


def compute_crops(directory):
    image = load_astronaut_image()
    two_faces = Image.fromarray(np.hstack([np.asarray(image)[:300, 100:350]] * 2))
    marked = Hint(landmarks_xy=LANDMARKS_XY)
    inputs = {
        "plain.jpg": (image, Hint()),
        "rotated.png": (image.rotate(90), Hint()),
        "tight.webp": (image.crop((175, 60, 275, 180)), Hint()),
        "large.jpg": (image.resize((2400, 2400)), Hint()),
        "dark.png": (ImageEnhance.Brightness(image.convert("L")).enhance(0.4), Hint()),
        "marked.jpg": (image, marked),
        "two.jpg": (two_faces, Hint()),
        "empty.jpg": (image.crop((0, 300, 200, 500)), Hint()),
        "supplied.jpg": (image, marked),
    }
    outputs = {}
    for name, (variant, hint) in inputs.items():
        variant.save(directory / name)
        settings = FaceSettings(backend="supplied" if name == "supplied.jpg" else "insightface")
        aligner = PhotoAligner(settings, CROP_SETTINGS, directory, "cpu")
        cache = aligner.open_cache()
        aligner.align_batch([(name, create_file_slice(directory / name), hint)], cache.directory)
        cache.refresh()
        outputs |= summarize_face(name, cache.get_outcome(name))
    return outputs


def write_edited_video(directory):
    """Write a lossless video of 4.4 s with a cut to a mirrored shot after 12 frames."""
    frames = create_oscillating_frames(110)
    shots = [*frames[:12], *(frame[:, ::-1] for frame in frames[12:])]
    return create_file_slice(write_video(directory / "video.mp4", shots, crf="0"))


def compute_clips(directory):
    aligner = PhotoAligner(FaceSettings(), CROP_SETTINGS, directory, "cpu")
    extractor = ClipExtractor(aligner, ClipSettings(frames=20), CleanSettings())
    cache = extractor.open_cache()
    job = ClipJob(write_edited_video(directory), end_s=1.28)
    extractor.extract_batch([job], cache.directory)
    cache.refresh()
    (clip,) = cache.get_outcome(job.id)
    timeline = json.loads(clip.timeline.read())
    return summarize_face("clip", clip) | {
        "times": f"{timeline['times_s'][0]} to {timeline['times_s'][-1]} s at {clip.fps} fps",
        "track geometry": np.ravel(timeline["landmarks_xy"][::5]),
    }


def compute_sampled_frames(directory):
    video = write_edited_video(directory)
    cache = open_frame_cache(directory)
    save_sampled_frames([video], cache.directory)
    cache.refresh()
    sampled = cache.get_outcome(create_entry_id(video))
    return {
        "length": f"{len(sampled.frames)} frames in {sampled.duration_s} s",
        "frame pixels": project([decode_crop(frame.read())[::4, ::4] for frame in sampled.frames]),
        "signature pixels": project(sampled.signature),
    }


def create_face_jpeg():
    return encode_crop(np.asarray(load_astronaut_image())[10:234, 112:336], CROP_SETTINGS)


def compute_features(directory):
    backend = load_backend(FaceSettings(), directory, "cpu")
    viewer = Viewer.from_standard_window(CROP_SETTINGS)
    extractors = {
        "raw embedding": FeatureExtractor(backend.compute_raw_embeddings, "", viewer, "cpu"),
        "embedding": FeatureExtractor(backend.compute_embeddings, "", viewer, "cpu"),
    }
    for network in ("face", NETWORK):
        settings = DldlSettings(network=network)
        extractors[network] = Backbone(settings, FaceSettings(), CROP_SETTINGS, directory, "cpu").extractor
    return {name: project(extractor.extract_from_jpegs([create_face_jpeg()])) for name, extractor in extractors.items()}


def compute_frame_features(directory):
    extractor = FrameEncoder(NETWORK, 112, CROP_SETTINGS, "cpu").extractor
    return {"features": project(extractor.extract_from_jpegs([create_face_jpeg()]))}


def compute_gallery_descriptors(directory):
    (directory / "crop.jpg").write_bytes(create_face_jpeg())
    transform = np.array([[1.0, 0, -112], [0, 1, -10]])
    face = StoredFace(
        create_file_slice(directory / "crop.jpg"), transform, np.reshape(LANDMARKS_XY, (5, 2)), (512, 512)
    )
    settings = SynthesisSettings(network=NETWORK, layers=("act1", "layer1", "layer2"), input_px=48)
    pixels = face.extract_window(settings.input_px).pixels
    descriptor = FeatureNetwork(settings, "cpu").compute_descriptors(pixels[None])[0]
    return {
        "window pixels": project(pixels),
        "descriptor": project(descriptor[:-1]),
        "glasses pixels": np.exp(descriptor[-1:]),
    }


CACHES = {
    "CROP_CACHE_VERSION": (CROP_CACHE_VERSION, compute_crops),
    "CLIP_CACHE_VERSION": ([CROP_CACHE_VERSION, CLIP_CACHE_VERSION], compute_clips),
    "FRAME_CACHE_VERSION": (FRAME_CACHE_VERSION, compute_sampled_frames),
    "FEATURE_CACHE_VERSION": (FEATURE_CACHE_VERSION, compute_features),
    "ENCODER_CACHE_VERSION": ([FEATURE_CACHE_VERSION, ENCODER_CACHE_VERSION], compute_frame_features),
    "DESCRIPTOR_CACHE_VERSION": ([FEATURE_CACHE_VERSION, DESCRIPTOR_CACHE_VERSION], compute_gallery_descriptors),
}


@pytest.mark.parametrize("version_name", CACHES)
def test_outputs_match_those_recorded_for_cache_version(version_name, tmp_path, request, monkeypatch):
    monkeypatch.setenv("AGELINE_DEVICE", "cpu")
    version, compute_outputs = CACHES[version_name]
    outputs = compute_outputs(tmp_path)
    path = Path(__file__).with_name(f"{version_name.lower().removesuffix('_cache_version')}.json")
    recorded = json.loads(path.read_text()) if path.is_file() else {"version": None}
    if request.config.getoption("--record-golden") and recorded["version"] != version:
        rounded = {
            name: value if isinstance(value, str) else np.round(value, 6).tolist() for name, value in outputs.items()
        }
        recorded = {"version": version, "platform": describe_platform(), **rounded}
        path.write_text(
            "{\n" + ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in recorded.items()) + "\n}\n"
        )

    assert recorded.pop("version") == version, "Record the new version's outputs with --record-golden."
    is_same_platform = recorded.pop("platform") == describe_platform()
    message = f"The output has changed, so users' caches are stale. Increment {version_name}."
    assert outputs.keys() == recorded.keys(), message
    for name, expected in recorded.items():
        if isinstance(expected, str):
            assert outputs[name] == expected, message
            continue
        tolerance = TOLERANCES.get(name.split()[-1], NETWORK_TOLERANCE)
        error = np.linalg.norm(np.subtract(outputs[name], expected)) / np.linalg.norm(expected)
        assert error <= (tolerance.same_platform if is_same_platform else tolerance.other_platform), (
            f"{name}: {message}"
        )
