"""Computes aging directions (old mean minus young mean) in feature space, and the distance that aging minimizes."""

from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from ..features import EXTRACTION_BATCH_SIZE
from .gallery import AgingGallery, FaceDescriptors
from .model import AgingRequest
from .tensors import compute_step_length, windows_to_tensor

GALLERY_FEATURE_BATCH_SIZE = 64
PROTOTYPE_AGE_COUNT = 12
POSE_GRID_SHAPE = (3, 2)  # The number of bins for yaw and for pitch.
PROTOTYPE_GENDERS = ("female", "male")
MIN_GENDER_FRACTION = 0.1  # Prototypes ignore gender unless each gender has this fraction of the gallery.


class DirectionAccumulator:
    """Computes the directions of one clip's frames, in order.

    Each direction is the previous one, updated with the features of the neighbors that were added or removed.
    """

    def __init__(self, gallery: AgingGallery) -> None:
        self._gallery = gallery
        self._last_weights = np.zeros((1, len(gallery.photos)), np.float32)
        self._last_direction = 0

    def compute_directions(self, weights: np.ndarray) -> Tensor:
        deltas = sum_weighted_features(self._gallery, np.diff(weights, axis=0, prepend=self._last_weights))
        directions = deltas.cumsum_(0).add_(self._last_direction)
        self._last_weights = weights[-1:]
        self._last_direction = directions[-1].clone()
        return directions


class FeatureTarget:
    """The features of `faces`, each moved along its direction by a step length that grows with `years`."""

    @torch.no_grad()
    def __init__(
        self, gallery: AgingGallery, faces: Tensor, directions: Tensor, years: Tensor, strength: float
    ) -> None:
        self._network = gallery.network
        self._scales = gallery.layer_scales.tolist()
        layer_directions = directions.split(self._network.layer_sizes, dim=1)
        layer_norms = torch.stack(
            [direction.norm(dim=1) / scale for direction, scale in zip(layer_directions, self._scales, strict=True)]
        )
        alpha = (strength * compute_step_length(years) / layer_norms.norm(dim=0).clamp(min=1e-3))[:, None]
        self._targets = [
            torch.addcmul(features, alpha, direction).to(features.dtype)
            for features, direction in zip(self._network(faces), layer_directions, strict=True)
        ]

    def compute_squared_distances(self, images: Tensor) -> Tensor:
        """Return the squared distance between each image's features and its target."""
        layer_distances = [
            _SquaredNorm.apply(features - target) / scale**2  # pyright: ignore
            for features, target, scale in zip(self._network(images), self._targets, self._scales, strict=True)
        ]
        return torch.stack(layer_distances).sum(0)


class AgePrototypes:
    """The mean features of a typical face's neighbors, on a grid of poses, ages and genders.

    The student learns directions between these means: a direction per training face would cost 200 forward passes.
    """

    def __init__(self, gallery: AgingGallery, allowed_mask: np.ndarray) -> None:
        self._ages = np.linspace(*gallery.age_range, PROTOTYPE_AGE_COUNT)
        gender_labels = gallery.records["gender"].to_numpy(object)
        minority_fraction = min((gender_labels == gender).mean() for gender in PROTOTYPE_GENDERS)
        genders = PROTOTYPE_GENDERS if minority_fraction >= MIN_GENDER_FRACTION else (None,)
        pose_bins = _partition_by_pose(gallery.descriptors.landmarks)
        median_faces = [
            FaceDescriptors(*(np.median(values[indices], axis=0, keepdims=True) for values in gallery.descriptors))
            for indices in pose_bins
        ]
        self._landmarks = np.concatenate([descriptors.landmarks for descriptors in median_faces])
        costs = [
            gallery.compute_costs(descriptors, AgingRequest(age, age, gender), allowed_mask)[0, 0]
            for descriptors, age, gender in product(median_faces, self._ages, genders)
        ]
        neighbors = find_lowest_cost_indices(np.stack(costs), gallery.neighbor_count)
        weights = compute_neighbor_weights(neighbors, len(gender_labels))
        self._means = sum_weighted_features(gallery, weights).view(len(pose_bins), PROTOTYPE_AGE_COUNT, -1)
        self._gender_count = len(genders)

    def assign_poses(self, descriptors: FaceDescriptors) -> np.ndarray:
        """Return the index of the nearest prototype pose for each face."""
        return cdist(descriptors.landmarks, self._landmarks).argmin(axis=1)

    def compute_direction(self, pose_index: int, age: float, target_age: float) -> Tensor:
        """Return the direction from `age` to `target_age`, clamped to the part that both genders have in common.

        The student has no gender input, so it must not learn gender-specific changes such as a beard.
        """
        weights = np.array(
            [np.interp([age, target_age], self._ages, one_hot) @ (-1, 1) for one_hot in np.eye(PROTOTYPE_AGE_COUNT)]
        )
        directions = self._means.new_zeros(self._means.shape[-1])
        for age_index in np.flatnonzero(weights):
            directions.add_(self._means[pose_index, age_index], alpha=weights[age_index])
        directions_by_gender = directions.view(self._gender_count, -1)
        first = directions_by_gender[0]
        last = directions_by_gender[-1]
        return first.clamp(last.clamp(max=0), last.clamp(min=0))


def find_lowest_cost_indices(costs: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` lowest costs along the last axis, in ascending order of cost."""
    indices = np.argpartition(costs, count - 1)[..., :count]
    return np.take_along_axis(indices, np.take_along_axis(costs, indices, -1).argsort(kind="stable"), -1)


def compute_neighbor_weights(neighbors: np.ndarray, gallery_size: int) -> np.ndarray:
    """Return each gallery photo's weight in the mean of `neighbors`, which has gallery indices on its last axis."""
    weights = np.zeros((*neighbors.shape[:-1], gallery_size), np.float32)
    np.put_along_axis(weights, neighbors, 1 / neighbors.shape[-1], -1)
    return weights


def subtract_age_group_weights(weights: np.ndarray) -> np.ndarray:
    """Return the old group's weights minus the young group's, for `weights` of shape (faces, 2, gallery)."""
    return weights[:, 1] - weights[:, 0]


@torch.no_grad()
def sum_weighted_features(gallery: AgingGallery, weights: np.ndarray) -> Tensor:
    """Return the weighted sum of the gallery's features for each row of `weights`.

    Each photo with a nonzero weight costs one forward pass.
    """
    network = gallery.network
    feature_count = sum(network.layer_sizes)
    used_indices = np.flatnonzero(weights.any(axis=0))
    sums = torch.zeros(len(weights), feature_count, device=network.device)
    features = torch.empty(min(GALLERY_FEATURE_BATCH_SIZE, len(used_indices)), feature_count, device=network.device)
    for start in range(0, len(used_indices), GALLERY_FEATURE_BATCH_SIZE):
        indices = used_indices[start : start + GALLERY_FEATURE_BATCH_SIZE]
        windows = np.stack([gallery.photos[index].extract_window(network.input_px).pixels for index in indices])
        for batch, output in zip(
            windows_to_tensor(windows, network.device).split(EXTRACTION_BATCH_SIZE),
            features[: len(indices)].split(EXTRACTION_BATCH_SIZE),
            strict=True,
        ):
            output.copy_(torch.cat(network(batch), dim=1))
        sums.addmm_(torch.from_numpy(weights[:, indices]).to(network.device), features[: len(indices)])
    return sums


class _SquaredNorm(torch.autograd.Function):
    """The squared norm of each row, accumulated in float32 without the float32 copies that autograd would make."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return rows * (2 * gradients[0][:, None]).to(rows.dtype)


def _partition_by_pose(landmarks: np.ndarray) -> list[np.ndarray]:
    """Return equal-sized bins of indices along the first two principal components of `landmarks`: yaw and pitch."""
    centered = landmarks - landmarks.mean(axis=0)
    components = np.linalg.eigh(centered.T @ centered)[1].T[::-1]
    bins = [np.arange(len(landmarks))]
    for component, bin_count in zip(components, POSE_GRID_SHAPE, strict=False):
        bins = [
            chunk
            for indices in bins
            for chunk in np.array_split(indices[(centered[indices] @ component).argsort()], bin_count)
        ]
    return bins
