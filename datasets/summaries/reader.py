"""Reads the shards of annotated videos."""

from typing import Any

import numpy as np

from ..faces.crop import decode_crop
from ..shards.reader import BaseShardReader
from .annotation import Annotation, read_npy


class SummaryReader(BaseShardReader):
    """A map-style data set of the annotated videos in the directory `dataset`.

    `splits` and `sources` select shards by name, and None selects all. Each video has an annotation, and either
    sampled frames or its source's precomputed features. `records` holds one manifest row per video.
    """

    modality = "summaries"

    def read_annotation(self, row: int) -> Annotation:
        """Return the annotation of the video at index `row`, without decoding its frames."""
        return Annotation.from_shard_files(self.files[row])

    def read_features(self, row: int) -> np.ndarray | None:
        """Return the precomputed features of the video at index `row`, or None if it is stored as frames."""
        return read_npy(self.files[row]["features.npy"]) if "features.npy" in self.files[row] else None

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return the video at index `row` as a dict of `annotation`, `row`, `key`, and `frames` or `features`.

        `frames` is a uint8 RGB array of shape (n, 224, 224, 3), sampled at two frames per second. `features` has one
        row per sampled frame.
        """
        frames = [decode_crop(file.read()) for file in self.list_frames(row)]
        content = {"frames": np.stack(frames)} if frames else {"features": self.read_features(row)}
        return content | {"annotation": self.read_annotation(row), "row": row, "key": self.records["key"][row].as_py()}
