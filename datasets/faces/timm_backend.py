"""Pooled features from pretrained timm networks, and the `supplied` face backend that uses them.

That backend needs no face model: the source supplies the landmarks, and a timm network computes the embeddings.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch.nn import functional as F

from ...schemas.build_settings import LayerPoolingSpecs
from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint
from ..hardware import Device
from ..image import ImageSource
from .backend import FACE_BATCH_SIZES, Face, compute_pooling_window, get_block_at_depth, run_in_padded_batches
from .geometry import estimate_face_box, order_landmarks

EMBEDDING_SIZE = 512
# A general-purpose network maps all faces to similar unit vectors. Duplicates of a photo are well within this distance.
DUPLICATE_DISTANCE = 0.075


class TimmNetwork(torch.nn.Module):
    """Maps NHWC RGB views to the concatenated, pooled feature maps of a timm network's stages."""

    def __init__(
        self, name: str, layers: LayerPoolingSpecs, device: Device, stage_indices: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.network: Any = load_timm_model(name, features_only=True, out_indices=stage_indices).eval()
        self.network.to(device, memory_format=torch.channels_last)
        config = self.network.pretrained_cfg
        self._layers = layers
        self._device: Device = device
        self.input_px: int = config["input_size"][-1]
        self.has_fixed_input_size: bool = config.get("fixed_input_size", False)
        self._mean = torch.tensor(config["mean"], device=device).view(3, 1, 1)
        self._std = torch.tensor(config["std"], device=device).view(3, 1, 1)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        stage_outputs = self.network((views.permute(0, 3, 1, 2) / 255 - self._mean) / self._std)
        pooled_features = []
        for depth, grid_size in self._layers:
            feature_maps = get_block_at_depth(stage_outputs, depth)
            if getattr(self.network, "output_fmt", None) == "NHWC":
                feature_maps = feature_maps.permute(0, 3, 1, 2)
            pooling_function = F.avg_pool2d if grid_size else F.max_pool2d
            kernel_size, stride = compute_pooling_window(feature_maps.shape[-1], grid_size)
            pooled_features.append(pooling_function(feature_maps, kernel_size, stride).flatten(1))
        return torch.cat(pooled_features, dim=1)

    @torch.inference_mode()
    def extract_features(self, views: np.ndarray) -> np.ndarray:
        return run_in_padded_batches(
            lambda batch: self(torch.from_numpy(batch).to(self._device)).cpu().numpy(),
            views,
            FACE_BATCH_SIZES[self._device],
        )


class SuppliedBackend:
    recognizes_identity = False

    def __init__(self, network_name: str, device: Device) -> None:
        self.network_id = network_name
        self._device: Device = device
        self._embedder = self.create_feature_module(((1, 1),))
        self._get_feature_module = cache(self.create_feature_module)
        channel_count = self._embedder.network.feature_info.channels()[-1]
        self._projection_matrix = (
            np.random.default_rng(0).standard_normal((channel_count, EMBEDDING_SIZE // 2)) / DUPLICATE_DISTANCE
        )

    def find_labeled_face(self, photo: ImageSource, hint: Hint) -> Face:
        if hint.landmarks_xy is None:
            raise Rejected(Reason.NO_FACE, "no landmarks were supplied, and `faces.backend: supplied` has no detector")
        landmarks = order_landmarks(hint.landmarks_xy)
        return Face(estimate_face_box(landmarks), landmarks, 1.0, "supplied")

    def track_face(self, frame: ImageSource, expected: Face) -> Face:
        return expected

    def find_all_faces(self, photo: ImageSource, hint: Hint) -> list[Face]:
        return [self.find_labeled_face(photo, hint)]

    def compute_embeddings(self, views: np.ndarray) -> np.ndarray:
        """Return random Fourier features of the network's output.

        Their cosine falls from 1 to 0 around DUPLICATE_DISTANCE, which matches the range of a face network's cosines.
        """
        # Adding the horizontally flipped view makes a mirrored duplicate match.
        vectors = self.compute_raw_embeddings(views) + self.compute_raw_embeddings(views[:, :, ::-1])
        angles = np.stack([vector / np.linalg.norm(vector) @ self._projection_matrix for vector in vectors])
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) / np.sqrt(EMBEDDING_SIZE // 2)

    def compute_raw_embeddings(self, views: np.ndarray) -> np.ndarray:
        return self._embedder.extract_features(views)

    def extract_features(self, views: np.ndarray, layers: LayerPoolingSpecs) -> np.ndarray:
        return self._get_feature_module(layers).extract_features(views)

    def create_feature_module(self, layers: LayerPoolingSpecs) -> TimmNetwork:
        return TimmNetwork(self.network_id, layers, self._device, stage_indices=range(4))


def load_timm_model(name: str, **options: Any) -> Any:
    """Return the pretrained timm model `name`. The Hugging Face Hub is contacted only if its weights are not cached."""
    try:
        config = timm.get_pretrained_cfg(name)
        cached_path = config and config.hf_hub_id and try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        config_overlay = {"file": cached_path} if isinstance(cached_path, str) else None
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=config_overlay, **options)
    except (RuntimeError, OSError) as error:
        raise AgelineError(f"Could not load the timm network {name}: {error}") from error
