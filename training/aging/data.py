"""Loads the faces to be aged from the shards. A photo is represented as a sequence of one frame."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from ...datasets.faces.crop import decode_crop
from ...datasets.faces.geometry import get_box_corners, transform_points
from ...datasets.file_io import FileSlice
from ...datasets.shards.reader import ClipReader
from ..metrics import MAX_NARROW_RANGE_YEARS, is_narrow_age_range
from .model import AgingRequest
from .window import FaceWindow, add_residual, extract_window_from_crop

MIN_OPEN_RANGE_AGE = 60  # A wide age range is usable only if it starts at this age or later, as "60 and over" does.


class StoredFace(NamedTuple):
    """A crop in a shard, with its geometry in the original image."""

    crop: FileSlice
    transform: np.ndarray
    landmarks: np.ndarray
    original_size: tuple[int, int]

    @classmethod
    def from_record(cls, crop: FileSlice, record: Any, transform: Any, landmarks: Any) -> StoredFace:
        return cls(crop, np.reshape(transform, (2, 3)), np.reshape(landmarks, (5, 2)), (record.width, record.height))

    def extract_window(self, size_px: int, jpeg: bytes | None = None) -> FaceWindow:
        """Return the face window. Pass `jpeg` if the crop has already been read."""
        pixels = decode_crop(jpeg or self.crop.read())
        return extract_window_from_crop(pixels, self.transform, self.landmarks, self.original_size, size_px)

    def apply_residual(self, residual: np.ndarray, window: FaceWindow) -> np.ndarray:
        """Return the crop with `residual` added. The padding outside the original image stays black."""
        original = decode_crop(self.crop.read())
        edited = original.copy()
        add_residual(edited, residual, window.transform)
        corners = transform_points(self.transform, get_box_corners(0, 0, *self.original_size)).round().astype(np.int32)
        return np.where(cv2.fillConvexPoly(np.zeros_like(original), corners, (1, 1, 1)), edited, original)


@dataclass(frozen=True)
class FaceSequence:
    """The frames of one clip or photo, with its manifest record and its reference photos."""

    record: Any
    frames: Sequence[StoredFace]
    input_px: int
    references: Sequence[FileSlice] = ()

    @cached_property
    def windows(self) -> list[FaceWindow]:
        return [frame.extract_window(self.input_px) for frame in self.frames]

    def create_request(self, years: float) -> AgingRequest:
        """Return a request to add `years` to the labeled age."""
        gender = None if pd.isna(self.record.gender) else self.record.gender
        population = None if pd.isna(self.record.population) else self.record.population
        return AgingRequest(self.record.age, self.record.age + years, gender, population)


def list_stored_faces(records: pd.DataFrame, crops: Sequence[FileSlice]) -> list[StoredFace]:
    """Return a face for each of `records`, a subset of a reader's records whose index holds positions in `crops`."""
    rows: list[Any] = list(records.itertuples())
    return [StoredFace.from_record(crops[row.Index], row, row.transform, row.landmarks_xy) for row in rows]


def load_clip_sequences(records: pd.DataFrame, clips: ClipReader, input_px: int) -> list[FaceSequence]:
    def load_sequence(row: Any) -> FaceSequence:
        files = clips.files[row.Index]
        geometry = json.loads(files["frames.json"].read())
        frames = [
            StoredFace.from_record(crop, row, transform, landmarks)
            for crop, transform, landmarks in zip(
                clips.list_frames(row.Index), geometry["transforms"], geometry["landmarks_xy"], strict=True
            )
        ]
        references = [file for name, file in files.items() if name.startswith("reference") and name.endswith(".jpg")]
        return FaceSequence(row, frames, input_px, references)

    return [load_sequence(row) for row in records.itertuples()]


def sample_round_robin(records: pd.DataFrame, max_count: int, group_by: Any = "group") -> pd.DataFrame:
    """Return up to `max_count` records, taking one from every group before a second from any.

    Keys end in a hash, so sorting by that suffix is a deterministic shuffle.
    """
    shuffled = records.iloc[records["key"].str[-16:].argsort(kind="stable")]
    return shuffled.iloc[shuffled.groupby(group_by, dropna=False).cumcount().argsort(kind="stable")[:max_count]]


def select_records_with_ages(records: pd.DataFrame) -> pd.DataFrame:
    """Return the records with an exact age, a narrow range, or a range such as "60 and over", with `age` filled in."""
    age_min = records["age_min"]
    age_max = records["age_max"]
    is_usable = is_narrow_age_range(age_min, age_max) | (age_min >= MIN_OPEN_RANGE_AGE)
    midpoints = (age_min + age_max.clip(upper=age_min + MAX_NARROW_RANGE_YEARS)) / 2
    return records.assign(age=records["age"].fillna(midpoints)).loc[is_usable]
