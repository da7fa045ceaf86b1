"""The features of one video's sampled frames, and the values that are derived from them without labels."""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.stats import rankdata

from ..features import l2_normalize

FRAME_NEIGHBOR_COUNT = 24
NOVELTY_NEIGHBOR_COUNT = 3
MAX_SIMILARITY_BLOCK_SIZE = 2**22  # The number of cosines that are held in memory at once.
# The standard deviations of the Gaussian filters along time.
FEATURE_BLUR_FRAMES = 3
NOVELTY_BLUR_FRAMES = 2
# With a small scale, weight decay keeps the policy from copying novelty or centrality, so it learns from content.
AUXILIARY_FEATURE_SCALE = 0.07


class FrameFeatures:
    """Holds a unit feature vector for each sampled frame of a video."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = l2_normalize(features.astype(np.float32))

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def neighbors(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the cosines of each frame's nearest neighbors, including itself, the nearest first."""
        neighbor_count = min(FRAME_NEIGHBOR_COUNT, len(self))
        index_blocks = []
        cosine_blocks = []
        for block in np.array_split(self.features, 1 + len(self) ** 2 // MAX_SIMILARITY_BLOCK_SIZE):
            cosines = block @ self.features.T
            indices = np.argpartition(cosines, -neighbor_count)[:, -neighbor_count:]
            indices = np.take_along_axis(indices, np.argsort(-np.take_along_axis(cosines, indices, 1)), 1)
            index_blocks.append(indices)
            cosine_blocks.append(np.take_along_axis(cosines, indices, 1))
        return np.concatenate(index_blocks), np.concatenate(cosine_blocks)

    @cached_property
    def novelty(self) -> np.ndarray:
        """The smoothed, standardized rank of each frame's distance from its nearest neighbors.

        It is high during action, and low during talking, titles and repeated footage.
        """
        mean_cosines = self.neighbors[1][:, 1 : 1 + NOVELTY_NEIGHBOR_COUNT].mean(axis=1).round(5)
        return gaussian_filter1d(standardize_values(rankdata(-mean_cosines)), NOVELTY_BLUR_FRAMES)

    @cached_property
    def temporal_centrality(self) -> np.ndarray:
        """The standardized, negated distance of each frame from the middle of the video."""
        return standardize_values(-np.abs(np.arange(len(self)) - (len(self) - 1) / 2))

    @cached_property
    def context_features(self) -> np.ndarray:
        """The features, centered and smoothed in time, with `novelty` and `temporal_centrality` as extra columns.

        They are centered because a frame's importance is relative to the rest of its video.
        """
        smoothed = gaussian_filter1d(self.features - self.features.mean(axis=0), FEATURE_BLUR_FRAMES, axis=0)
        return np.column_stack(
            [smoothed, AUXILIARY_FEATURE_SCALE * self.novelty, AUXILIARY_FEATURE_SCALE * self.temporal_centrality]
        )


def standardize_values(values: np.ndarray) -> np.ndarray:
    """Return `values` with zero mean and unit variance along the last axis. Constant values become zeros."""
    centered = values - values.mean(axis=-1, keepdims=True, dtype=float)
    return (centered / centered.std(axis=-1, keepdims=True).clip(1e-6)).astype(np.float32)
