"""Computes the inputs of the `pixels` and `deep` variants from stored crops."""

from pathlib import Path

import cv2
import numpy as np

from ...datasets.faces.backend import load_backend
from ...datasets.faces.crop import decode_standard_view
from ...datasets.file_io import FileSlice
from ...datasets.hardware import Device
from ...datasets.shards.views import Viewer
from ...schemas.build_settings import CropSettings, FaceSettings
from ..features import FeatureExtractor, l2_normalize

# The region of the standard view from the eyebrows to the chin, without hair or background.
INNER_FACE_ROWS = slice(28, 112)
INNER_FACE_COLUMNS = slice(18, 94)
PIXEL_INPUT_SIZE_XY = (32, 35)


class CanInputExtractor:
    def __init__(
        self, face_settings: FaceSettings, crop_settings: CropSettings, cache_directory: Path, device: Device
    ) -> None:
        self.backend = load_backend(face_settings, cache_directory, device)
        self._crop_settings = crop_settings
        self._cache_directory = cache_directory
        self.network_id = self.backend.network_id
        self._extractor = FeatureExtractor(
            self.backend.compute_raw_embeddings,
            f"{self.network_id} output",
            Viewer.from_standard_window(crop_settings),
            device,
        )

    def extract_deep_features(self, crops: list[FileSlice]) -> np.ndarray:
        """Return the face network's embedding of each crop, through the feature cache."""
        return _merge_mirrored_features(self._extractor.extract_from_crops(crops, self._cache_directory))

    def extract_deep_features_from_jpegs(self, jpegs: list[bytes]) -> np.ndarray:
        """Return the same features as `extract_deep_features`, without using the cache."""
        return _merge_mirrored_features(self._extractor.extract_from_jpegs(jpegs))

    def extract_pixel_features(self, crops: list[FileSlice]) -> np.ndarray:
        """Return each crop's inner face as a row of grayscale pixels, scaled to [0, 1] and shifted to zero mean."""
        gray_views = (
            cv2.cvtColor(decode_standard_view(crop.read(), self._crop_settings), cv2.COLOR_RGB2GRAY) for crop in crops
        )
        inner_faces = np.array(
            [
                cv2.resize(view[INNER_FACE_ROWS, INNER_FACE_COLUMNS], PIXEL_INPUT_SIZE_XY, interpolation=cv2.INTER_AREA)
                for view in gray_views
            ]
        )
        pixels = inner_faces.reshape(len(crops), -1).astype(np.float32) / 255
        return pixels - pixels.mean(axis=1, keepdims=True)


def _merge_mirrored_features(features: np.ndarray) -> np.ndarray:
    """Sum the unit vectors of each face and its mirror image, and scale the sum to a mean square of 1."""
    return l2_normalize(l2_normalize(features.astype(np.float32)).sum(axis=1)) * np.float32(features.shape[2] ** 0.5)
