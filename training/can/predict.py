"""Compares the faces in a user's photos with a workspace's trained model."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import expit

from ...datasets.faces.backend import Face
from ...datasets.faces.crop import crop_face
from ...datasets.hardware import Device
from ...datasets.image import Photo
from ...schemas.reasons import Rejected
from ...schemas.workspace import Workspace
from ..inference import UserPhotoLoader
from ..model_io import load_model
from .features import CanInputExtractor
from .model import CanMetadata, CanModel

DetectedFace = tuple[list[int], np.ndarray]
"""A face's bounding box as x1, y1, x2, y2, and its input vector for the model."""


@dataclass(frozen=True)
class FaceMatch:
    """The result of comparing two faces. The field names are keys in the output of `ageline match --json`."""

    probability: float
    """The probability that both show the same person, from even prior odds or those of `apply_gallery_prior`."""
    log_odds: float
    """The log likelihood ratio of the two faces, which excludes the prior."""
    cosine: float
    box_xyxy: list[int]

    def apply_gallery_prior(self, face_count: int) -> FaceMatch:
        """Return the match with prior odds of 1 to `face_count`."""
        return replace(self, probability=round(float(expit(self.log_odds - math.log(face_count))), 4))


class FaceMatcher:
    """Compares faces with the `deep` variant. Its methods raise `Rejected` for a file that cannot be read."""

    def __init__(self, workspace: Workspace, device: Device) -> None:
        self._metadata, weights = load_model(workspace.get_model_directory("can"), CanMetadata)
        self._input_extractor = CanInputExtractor(
            self._metadata.faces, self._metadata.crop, workspace.cache_directory, device
        )
        self._metadata.check_network(self._input_extractor.network_id)
        self._model = CanModel.from_arrays(weights["deep"])
        self._photo_loader = UserPhotoLoader(workspace, self._metadata.faces)

    def extract_main_face(self, path: Path) -> DetectedFace:
        """Return the main face. Raise `Rejected` if there is none, two of similar size, or it fails a quality rule."""
        photo, hint = self._photo_loader.load_photo(path)
        return self._extract_face_input(photo, self._input_extractor.backend.find_labeled_face(photo, hint))

    def extract_all_faces(self, path: Path) -> list[DetectedFace]:
        """Return the faces that pass the quality rules. Raise `Rejected` if there are faces, but none passes."""
        photo, hint = self._photo_loader.load_photo(path)
        usable_faces = []
        rejections = []
        for face in self._input_extractor.backend.find_all_faces(photo, hint):
            try:
                usable_faces.append(self._extract_face_input(photo, face))
            except Rejected as rejection:
                rejections.append(rejection)
        if rejections and not usable_faces:
            raise rejections[0]
        return usable_faces

    def find_best_match(self, probe: DetectedFace, candidates: list[DetectedFace]) -> FaceMatch:
        """Return the match between `probe` and the candidate with the highest log odds."""
        embeddings = self._model(np.array([inputs for _, inputs in (probe, *candidates)]))
        rows = np.arange(len(candidates) + 1)
        log_odds = embeddings.compute_score_matrix(rows[:1], rows[1:])[0]
        best_index = int(log_odds.argmax())
        return FaceMatch(
            probability=round(float(expit(log_odds[best_index])), 4),
            log_odds=round(float(log_odds[best_index]), 4),
            cosine=round(float(embeddings.vectors[0] @ embeddings.vectors[best_index + 1]), 4),
            box_xyxy=candidates[best_index][0],
        )

    def _extract_face_input(self, photo: Photo, face: Face) -> DetectedFace:
        crop = crop_face(photo, face, self._metadata.crop)
        if rejection := self._photo_loader.check_quality(photo, face, crop.view):
            raise rejection
        box_xyxy = face.box_xyxy.round().astype(int).tolist()
        return box_xyxy, self._input_extractor.extract_deep_features_from_jpegs([crop.jpeg])[0]
