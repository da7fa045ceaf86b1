"""Builders of sample records and of published data sets."""

import numpy as np

from ageline.datasets.faces.crop import encode_crop
from ageline.datasets.hashing import hash_bytes
from ageline.datasets.publishing import publish
from ageline.datasets.shards.writer import ShardPlan, assign_shards
from ageline.schemas.build_settings import CropSettings, ShardSettings
from ageline.schemas.record import Sample


def create_sample_record(index, **overrides):
    checksum = hash_bytes(str(index).encode())
    age = float(index % 100)
    values = {
        **{
            "key": f"mine-{checksum[:16]}",
            "source": "mine",
            "origin": f"Dr. {index}.jpg.chip.jpg",
            "sha256": checksum,
        },
        **{"modality": "faces", "shard": "", "split": "train", "fold": index % 5, "group": f"g{index}"},
        **{"age": age, "age_min": age, "age_max": age, "age_basis": "stated", "width": 200, "height": 200},
        **{"box_xyxy": [0.0] * 4, "landmarks_xy": [0.0] * 10, "transform": [0.0] * 6, "det_score": 0.9},
        **{"det_attempt": "160", "face_px": 100.0, "padded_share": 0.0, "cut_share": 0.0, "sharpness": 0.3},
    }
    return Sample(**values | overrides)


def write_dataset(dataset_directory, samples, samples_per_shard=1000, gray_levels=None, files=None):
    """Publish `samples` with uniform gray crops, and return `dataset_directory`.

    A photo's gray level is its entry in `gray_levels`, or else its `age_min`. A clip's frames alternate around its
    `age_max`. `files` maps each key to its file contents by suffix, and replaces the generated crops.
    """

    def get_gray_levels(sample):
        if sample.modality == "faces":
            return {"jpg": (gray_levels or {}).get(sample.key, sample.age_min)}
        return {f"{index:04d}.jpg": sample.age_max + (-6, 6)[index % 2] for index in range(sample.frames)}

    crop_settings = CropSettings(size_px=64)
    crops = files or {
        sample.key: {
            name: encode_crop(np.full((64, 64, 3), gray_level, np.uint8), crop_settings)
            for name, gray_level in get_gray_levels(sample).items()
        }
        for sample in samples
    }
    staging_directory = publish.reset_staging_directory(dataset_directory)
    shards = [
        ShardPlan.from_samples(shard_samples, crops).write(staging_directory)
        for shard_samples in assign_shards(samples, ShardSettings(samples=samples_per_shard)).values()
    ]
    publish.publish_dataset(dataset_directory, crop_settings, shards, publish.create_manifest_table(samples), [])
    return dataset_directory


PROTOCOL_SOURCES_YAML = """sources:
  large: {kind: table, path: large}
  small: {kind: table, path: small}
  held: {kind: table, path: held, split: test}
  extra: {kind: table, path: extra, split: train}
"""


def create_protocol_samples():
    """Return the samples of PROTOCOL_SOURCES_YAML. `small` has 20 groups, 5 of which are also in `large`."""

    def assign_group(index):
        return {"group": f"g{index}", "split": ("train", "test", "train", "val")[index % 4], "fold": index % 5}

    return [
        *(create_sample_record(index, source="large", **assign_group(index)) for index in range(120)),
        *(create_sample_record(index, source="small", **assign_group(115 + index % 20)) for index in range(120, 180)),
        *(create_sample_record(index, source="held", split="test", split_basis="fixed") for index in range(180, 190)),
        *(create_sample_record(index, source="extra", split_basis="fixed") for index in range(190, 200)),
    ]
