"""The interface for face detection and embedding, its shared helpers, and the loader of its implementations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ...schemas.build_settings import FaceSettings, LayerPoolingSpecs
from ...schemas.record import Hint
from ..hardware import Device
from ..image import ImageSource
from ..process_settings import disable_telemetry
from .geometry import get_roll_degrees
from .model_pack import fetch_pack

if TYPE_CHECKING:
    import torch

FACE_BATCH_SIZES = {"cuda": 16, "cpu": 1}  # Larger batches are no faster on the CPU.


@dataclass(frozen=True)
class Face:
    box_xyxy: np.ndarray
    landmarks: np.ndarray
    score: float
    detection_pass: str
    embedding: np.ndarray | None = None
    """Set if the search had to compute it to verify the detection."""

    @property
    def roll_degrees(self) -> float:
        return get_roll_degrees(self.landmarks)

    @property
    def size_px(self) -> float:
        return compute_box_size(self.box_xyxy)


class FaceBackend(Protocol):
    """Detects faces and computes their embeddings and features.

    `views` are RGB standard views of shape (n, 112, 112, 3). No result depends on the other views in its batch.
    """

    network_id: str
    """Identifies the weights that `compute_embeddings` and `extract_features` use."""
    recognizes_identity: bool
    """Whether `compute_embeddings` matches a person across poses. If false, it matches only duplicates of a photo."""

    def find_labeled_face(self, photo: ImageSource, hint: Hint) -> Face:
        """Return the face that the photo's label refers to. Raise `Rejected` if there is none or it is ambiguous."""
        ...

    def track_face(self, frame: ImageSource, expected: Face) -> Face:
        """Return the face near `expected` in a video frame. Raise `Rejected` as `find_labeled_face` does."""
        ...

    def find_all_faces(self, photo: ImageSource, hint: Hint) -> list[Face]: ...

    def compute_embeddings(self, views: np.ndarray) -> np.ndarray:
        """Return unit vectors. A cosine above 0.7 means the same person; duplicates of a photo are close to 1."""
        ...

    def compute_raw_embeddings(self, views: np.ndarray) -> np.ndarray:
        """Return the network's unmodified output, without the speed optimizations of `compute_embeddings`."""
        ...

    def extract_features(self, views: np.ndarray, layers: LayerPoolingSpecs) -> np.ndarray:
        """Return the pooled activations of `layers`, which retain more age information than the embedding."""
        ...

    def create_feature_module(self, layers: LayerPoolingSpecs) -> torch.nn.Module:
        """Return a new trainable module that computes the same features as `extract_features`."""
        ...


_backend_cache: dict[tuple[str, Path, Device], FaceBackend] = {}


def load_backend(settings: FaceSettings, cache_root: Path, device: Device) -> FaceBackend:
    """Return the backend that `settings` selects, creating it once per process.

    Missing weights are downloaded, so call this once before starting any workers.
    """
    key = settings.model_dump_json(), cache_root, device
    if key not in _backend_cache:
        _backend_cache[key] = _create_backend(settings, cache_root, device)
    return _backend_cache[key]


def compute_box_size(box_xyxy: np.ndarray) -> float:
    """Return the square root of the box's area, or 0 for an empty box."""
    return float(np.sqrt(max(box_xyxy[2] - box_xyxy[0], 0) * max(box_xyxy[3] - box_xyxy[1], 0)))


def compute_box_overlap(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> float:
    """Return the fraction of the smaller box's area that lies inside the other box."""
    intersection_xyxy = np.concatenate(
        [np.maximum(first_xyxy[:2], second_xyxy[:2]), np.minimum(first_xyxy[2:], second_xyxy[2:])]
    )
    smaller_size = min(compute_box_size(first_xyxy), compute_box_size(second_xyxy))
    return (compute_box_size(intersection_xyxy) / max(smaller_size, 1e-6)) ** 2


def run_in_padded_batches(
    network: Callable[[np.ndarray], np.ndarray], images: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return the outputs of `network` for `images`.

    The last batch is padded to `batch_size`, because floating-point results depend on the batch shape.
    """
    padded_count = math.ceil(len(images) / batch_size) * batch_size
    batch_indices = np.arange(padded_count).clip(max=len(images) - 1).reshape(-1, batch_size)
    return np.concatenate([network(images[indices]) for indices in batch_indices])[: len(images)]


def get_block_at_depth[T](blocks: Sequence[T], depth: float) -> T:
    """Return the block at `depth`, a fraction from 0 to 1, so that one setting fits networks of any length."""
    return blocks[max(round(depth * len(blocks)), 1) - 1]


def compute_pooling_window(map_size: int, grid_size: int) -> tuple[int, int]:
    """Return the kernel size and stride that pool a square feature map from `map_size` to `grid_size` per side."""
    grid_size = min(max(grid_size, 1), map_size)
    return map_size - map_size // grid_size * (grid_size - 1), map_size // grid_size


def _create_backend(settings: FaceSettings, cache_root: Path, device: Device) -> FaceBackend:
    disable_telemetry()
    if settings.backend == "supplied":
        from .timm_backend import SuppliedBackend

        return SuppliedBackend(settings.network, device)
    from .insightface_backend import InsightBackend

    return InsightBackend(fetch_pack(settings, cache_root), settings, device)
