"""Per-frame human annotations of a video: their validation, and their format in a shard."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ...schemas.reasons import Reason, Rejected
from ..file_io import FileSlice
from ..hashing import hash_bytes

MAX_ANNOTATED_FRAMES = 5_000_000
MAX_ARRAY_VALUES = 2**28
FRAME_COUNT_TOLERANCE = 0.01  # A fraction of the frame count. Decoders disagree on a video's last few frames.
_ANNOTATION_ARRAY_FIELDS = ("picks", "bounds", "importance", "keyframes")


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """The annotation of one video. Frame indices refer to the original, whose frame rate may differ from the copy's."""

    scores: np.ndarray
    """One row per annotator, and one column per frame."""
    rated: bool
    """If true, `scores` holds ratings. If false, each row is one annotator's summary, with 1 for a selected frame."""
    f_score_by: Literal["mean", "max"]
    """How the F-scores against the individual annotators are aggregated."""
    bounds: np.ndarray | None = None
    """The index of each shot's first frame, followed by the frame count."""
    picks: np.ndarray | None = None
    """The frame index of each sampled frame, or of each row of precomputed features."""
    importance: np.ndarray | None = None
    keyframes: np.ndarray | None = None
    """`importance` and `keyframes` are the source's own training targets, with one value per pick."""

    @property
    def frame_count(self) -> int:
        return self.scores.shape[1]

    def get_shard_files(self) -> dict[str, bytes]:
        """Return the annotation's shard members, by suffix."""
        arrays = {name: getattr(self, name) for name in _ANNOTATION_ARRAY_FIELDS}
        fields = {name: array.tolist() for name, array in arrays.items() if array is not None}
        fields |= {"rated": self.rated, "f_score_by": self.f_score_by}
        annotation_json = json.dumps(fields, separators=(",", ":"))
        return {"annotation.json": annotation_json.encode(), "scores.npy": encode_npy(self.scores)}

    @classmethod
    def from_shard_files(cls, files: Mapping[str, FileSlice]) -> Annotation:
        fields = json.loads(files["annotation.json"].read())
        arrays = {name: np.array(fields[name]) for name in _ANNOTATION_ARRAY_FIELDS if name in fields}
        return cls(scores=read_npy(files["scores.npy"]), **fields | arrays)


@dataclass(frozen=True, kw_only=True)
class AnnotatedVideo:
    """One input of the modality `summaries`."""

    content: FileSlice | np.ndarray
    """A video file, or its precomputed features."""
    annotation: Annotation
    title: str | None = None
    """A name that identifies the video across sources."""
    duration_s: float | None = None
    """The duration of the video that was annotated. If None, the duration of `content` is used."""
    fold: tuple[int, int] | None = None
    """The video's fold in the source's own split, and that split's fold count."""

    @cached_property
    def checksum(self) -> str:
        return self.content.sha256 if isinstance(self.content, FileSlice) else hash_bytes(encode_npy(self.content))


def encode_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


def read_npy(file: FileSlice) -> np.ndarray:
    return np.load(io.BytesIO(file.read()))


def parse_float_array(values: Any, description: str, dimension_count: int) -> np.ndarray:
    """Return `values` as a non-empty, finite float32 array with `dimension_count` dimensions, or raise `Rejected`.

    `description` names the array in the reject detail. The size of an HDF5 array is checked before it is read.
    """
    value_count = getattr(values, "size", None)
    if value_count and value_count > MAX_ARRAY_VALUES:
        raise Rejected(
            Reason.TOO_LARGE,
            f"{description} has {value_count:,} values, which exceeds the limit of {MAX_ARRAY_VALUES:,}",
        )
    try:
        array = np.asarray(values, np.float32)
    except (ValueError, TypeError, OSError) as error:
        raise Rejected(Reason.BAD_LABEL, f"{description} is not a numeric array with rows of equal length") from error
    if dimension_count == 1 and array.squeeze().ndim <= 1:
        array = array.ravel()
    if values is None or array.ndim != dimension_count or not array.size or not np.isfinite(array).all():
        raise Rejected(
            Reason.BAD_LABEL,
            f"{description} is missing or empty, has non-finite values, or is not {dimension_count}-dimensional",
        )
    return array


def validate_scores(scores: np.ndarray) -> np.ndarray:
    """Return `scores`, as uint8 if that is lossless. Raise `Rejected` if they are too long, negative or constant."""
    if scores.shape[1] > MAX_ANNOTATED_FRAMES:
        raise Rejected(
            Reason.TOO_LARGE,
            f"the annotation has {scores.shape[1]:,} frames, which exceeds the limit of {MAX_ANNOTATED_FRAMES:,}",
        )
    if scores.min() < 0 or not np.ptp(scores.astype(np.float32), axis=1).any():
        raise Rejected(Reason.BAD_LABEL, "the scores include a negative value, or are the same for every frame")
    uint8_scores = scores.clip(max=255).astype(np.uint8)
    return uint8_scores if np.array_equal(uint8_scores, scores) else scores


def validate_shot_bounds(bounds: np.ndarray, frame_count: int) -> np.ndarray:
    """Return `bounds` as integers that end at exactly `frame_count`.

    Raise `Rejected` unless they start at 0, strictly increase, and end within FRAME_COUNT_TOLERANCE of `frame_count`.
    """
    if len(bounds) < 2 or bounds[0] != 0 or (np.diff(bounds) <= 0).any():
        raise Rejected(Reason.BAD_LABEL, "the shot boundaries must start at frame 0 and be strictly increasing")
    if abs(bounds[-1] - frame_count) > 1 + FRAME_COUNT_TOLERANCE * frame_count:
        raise Rejected(
            Reason.BAD_LABEL, f"the shots cover {bounds[-1]:.0f} frames, but the annotation has {frame_count} frames"
        )
    return np.append(bounds[:-1][bounds[:-1] < frame_count], frame_count).astype(int)
