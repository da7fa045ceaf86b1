"""Inference on a user's files: loads photos, checks face quality, and clusters a video's faces by identity."""

from functools import cached_property
from pathlib import Path

import numpy as np

from ..datasets.faces.backend import Face
from ..datasets.faces.quality import find_threshold_violation, measure_luminance, measure_sharpness, measure_truncation
from ..datasets.file_types import check_photo_size
from ..datasets.hashing import hash_bytes
from ..datasets.image import ImageSource, Photo
from ..schemas.build_settings import CleanSettings, FaceSettings
from ..schemas.params import load_params
from ..schemas.reasons import Reason, Rejected
from ..schemas.record import Hint
from ..schemas.workspace import Workspace

# A face below this cosine to the mean embedding of every known identity starts a new identity.
SAME_PERSON_COSINE = 0.4


class IdentityClusterer:
    """Clusters the face embeddings of one video incrementally."""

    def __init__(self) -> None:
        self._embedding_sums: list[np.ndarray] = []

    def assign_identity(self, embedding: np.ndarray, used_indices: list[int]) -> int:
        """Return the index of the identity of `embedding`. Indices count from 0, in order of first appearance.

        `used_indices` are excluded, because they belong to other faces in the same frame.
        """
        identity_cosines = (
            embedding @ embedding_sum / np.linalg.norm(embedding_sum) for embedding_sum in self._embedding_sums
        )
        cosines = np.array([*identity_cosines, SAME_PERSON_COSINE])
        cosines[used_indices] = -1
        index = int(cosines.argmax())
        if index == len(self._embedding_sums):
            self._embedding_sums.append(np.zeros_like(embedding))
        self._embedding_sums[index] += embedding
        return index


class UserPhotoLoader:
    """Loads the photos that a user passes to a trained model."""

    def __init__(self, workspace: Workspace, face_settings: FaceSettings) -> None:
        self._workspace = workspace
        self._face_settings = face_settings

    def load_photo(self, path: Path) -> tuple[Photo, Hint]:
        """Return the photo at `path`, and a hint for locating its face.

        The `supplied` backend has no detector, so its hint has the data set's landmarks for the same file.
        """
        check_photo_size(read_file_size(path))
        data = path.read_bytes()
        photo = Photo(data)
        if self._face_settings.backend == "supplied":
            return photo, Hint(self._landmarks_by_sha256.get(hash_bytes(data)))
        return photo, Hint()

    def check_quality(self, image: ImageSource, face: Face, view: np.ndarray) -> Rejected | None:
        """Return the `clean` rule of the workspace that `face` violates, if any. No model is trained on such faces."""
        face_px = round(face.size_px, 1)
        luminance = round(measure_luminance(view), 1)
        truncation = measure_truncation(image, face)
        sharpness = round(measure_sharpness(view), 4)
        return find_threshold_violation(face_px, truncation, sharpness, luminance, self._clean_settings)

    @cached_property
    def _clean_settings(self) -> CleanSettings:
        path = self._workspace.params_path
        return load_params(path).clean if path.is_file() else CleanSettings()

    @cached_property
    def _landmarks_by_sha256(self) -> dict[str, tuple[float, ...]]:
        from ..datasets.publishing.publish import read_published_landmarks

        return read_published_landmarks(self._workspace.dataset_directory)


def read_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or raise `Rejected` if it cannot be opened."""
    try:
        with path.open("rb") as file:
            return file.seek(0, 2)
    except OSError as error:
        raise Rejected(Reason.UNREADABLE, error.strerror or "the file cannot be opened") from error
