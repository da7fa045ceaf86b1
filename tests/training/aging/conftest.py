import json
from types import SimpleNamespace

import numpy as np
import pytest

from ageline.datasets.demo.faces import SyntheticPerson, render_synthetic_photo
from ageline.datasets.faces.backend import Face
from ageline.datasets.faces.crop import crop_face
from ageline.datasets.faces.geometry import estimate_face_box
from ageline.datasets.shards.reader import AgeLabeledReader, ClipReader
from ageline.schemas.build_settings import CropSettings, FaceSettings
from ageline.schemas.methods.aging import AgingSettings, SynthesisSettings
from ageline.training.aging.data import load_clip_sequences
from ageline.training.aging.gallery import create_aging_gallery
from ageline.training.aging.window import ArrayImage
from support.samples import create_sample_record, write_dataset

SYNTHESIS_SETTINGS = SynthesisSettings(
    network="resnet18.a1_in1k", layers=("act1", "layer1", "layer2"), input_px=48, neighbours=6, steps=10, smoothness=10
)


def create_crop(pixels, landmarks):
    """Return the face crop as a JPEG, and the record fields that describe its geometry."""
    crop = crop_face(ArrayImage(pixels), Face(estimate_face_box(landmarks), landmarks, 1, ""), CropSettings(size_px=64))
    geometry = {"transform": crop.transform.ravel().tolist(), "landmarks_xy": landmarks.ravel().tolist()}
    return crop.jpeg, geometry | {"width": pixels.shape[1], "height": pixels.shape[0]}


@pytest.fixture(scope="session")
def synthetic_data(tmp_path_factory):
    """160 photos, and one clip for each of four people. Ten of the photos are in the first clip's group, `g1000`."""
    root = tmp_path_factory.mktemp("drawn")
    rng = np.random.default_rng(0)
    samples = []
    files = {}
    for index in range(160):
        person = SyntheticPerson(index, is_female=bool(index % 2))
        age = float(10 + index * 7 % 65)
        jpeg, geometry = create_crop(*render_synthetic_photo(person, int(age), rng))
        labels = {"age": age, "age_min": age, "age_max": age, "gender": "female" if person.is_female else "male"}
        samples.append(create_sample_record(index, **labels, **geometry, group="g1000" if index < 10 else f"g{index}"))
        files[samples[-1].key] = {"jpg": jpeg}
    for index in range(1000, 1004):
        frames = [
            create_crop(*render_synthetic_photo(SyntheticPerson(index, is_female=True), 30, rng)) for _ in range(12)
        ]
        labels = {"age": 30.0, "age_min": 29.0, "age_max": 30.0, "gender": "female", "birth_year": 1980}
        samples.append(
            create_sample_record(index, modality="clips", frames=12, start_s=0.0, fps=25.0, **labels, **frames[0][1])
        )
        frame_metadata = {
            "transforms": [geometry["transform"] for _, geometry in frames],
            "landmarks_xy": [geometry["landmarks_xy"] for _, geometry in frames],
        }
        files[samples[-1].key] = {f"{frame_index:04d}.jpg": jpeg for frame_index, (jpeg, _) in enumerate(frames)}
        files[samples[-1].key]["frames.json"] = json.dumps(frame_metadata).encode()
    dataset_directory = write_dataset(root / "dataset", samples, files=files)
    photo_reader = AgeLabeledReader(dataset_directory)
    clip_reader = ClipReader(dataset_directory)
    clip_records = clip_reader.records.to_pandas().sort_values("group")
    return SimpleNamespace(
        photo_reader=photo_reader,
        clip_reader=clip_reader,
        settings=AgingSettings(synthesis=SYNTHESIS_SETTINGS),
        gallery=create_aging_gallery(
            photo_reader, SYNTHESIS_SETTINGS, FaceSettings(backend="supplied"), root / "cache", "cpu"
        ),
        clips=load_clip_sequences(clip_records, clip_reader, SYNTHESIS_SETTINGS.input_px),
    )
