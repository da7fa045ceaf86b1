"""The rewards and losses of a policy.

`logits` has the logit of selecting each frame. `actions` has a row for each episode, true for each selected frame.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional as F

from .features import FrameFeatures

SELECTION_RATE_PENALTY_WEIGHT = 0.01
BASELINE_MOMENTUM = 0.9
ENTROPY_TEMPERATURE = 2


class SummaryRewards:
    """Computes the paper's two rewards for all episodes of a video at once, in time and memory linear in its length."""

    def __init__(self, frames: FrameFeatures, near_frames: int | None) -> None:
        """Frames more than `near_frames` apart count as having cosine 0. If it is None, all pairs are compared."""
        self._features = frames.features
        self._neighbor_indices, self._neighbor_cosines = frames.neighbors
        self._banded_cosines = None  # At [t, k], the cosine between frames t and t + k + 1.
        if near_frames:
            padded_features = np.pad(self._features[1:], ((0, near_frames), (0, 0)))
            following_features = sliding_window_view(padded_features, near_frames, axis=0)
            self._banded_cosines = np.einsum("td,tdk->tk", self._features, following_features)

    def compute_diversity(self, actions: np.ndarray) -> np.ndarray:
        """Return each episode's mean of 1 - cosine over pairs of selected frames, or 0 if it has no pair."""
        selected = actions.astype(np.float32)
        counts = actions.sum(axis=1)
        if self._banded_cosines is None:
            squared_norms = np.square(self._features).sum(axis=1)
            cosine_sums = np.square(selected @ self._features).sum(axis=1) - selected @ squared_norms
        else:
            band_width = self._banded_cosines.shape[1]
            following = sliding_window_view(np.pad(selected[:, 1:], ((0, 0), (0, band_width))), band_width, axis=1)
            cosine_sums = 2 * np.einsum("nt,ntk,tk->n", selected, following, self._banded_cosines)
        return np.where(counts > 1, 1 - cosine_sums / np.maximum(counts * (counts - 1), 1), 0)

    def compute_representativeness(self, actions: np.ndarray) -> np.ndarray:
        """Return each episode's exp(-mean distance from a frame to the nearest selected one), or 0 if it has none."""
        neighbor_actions = actions[:, self._neighbor_indices]
        cosines = self._neighbor_cosines[np.arange(len(self._features)), neighbor_actions.argmax(axis=2)]
        for episode, is_neighbor_selected in enumerate(neighbor_actions):
            # Rarely, no neighbor of a frame is selected. That frame is compared with all selected frames.
            is_uncovered = ~is_neighbor_selected.any(axis=1)
            if is_uncovered.any() and actions[episode].any():
                selected_cosines = self._features[is_uncovered] @ self._features[actions[episode]].T
                cosines[episode, is_uncovered] = selected_cosines.max(axis=1)
        distances = np.sqrt((2 - 2 * cosines).clip(0)) * ~actions
        return np.exp(-distances.mean(axis=1)) * actions.any(axis=1)


def compute_reinforce_loss(logits: Tensor, actions: Tensor, rewards: Tensor, baseline: Tensor) -> Tensor:
    """Return the mean of -(rewards - baseline) log P(actions), plus a penalty on a selection rate other than 0.5."""
    log_probabilities = F.logsigmoid(torch.where(actions, logits, -logits)).sum(dim=1)
    return (
        -((rewards - baseline) * log_probabilities).mean()
        + SELECTION_RATE_PENALTY_WEIGHT * (logits.sigmoid().mean() - 0.5).square()
    )


def update_reward_baseline(baseline: Tensor, rewards: Tensor) -> Tensor:
    """Return the next value of the exponential moving average of a video's mean reward."""
    return BASELINE_MOMENTUM * baseline + (1 - BASELINE_MOMENTUM) * rewards.mean()


def compute_keyframe_loss(logits: Tensor, keyframes: Tensor) -> Tensor:
    """Return the negative log probability of selecting all `keyframes`."""
    return -F.logsigmoid(logits[keyframes]).sum()


def compute_expected_reward_loss(logits: Tensor, rewards: Tensor) -> Tensor:
    """Return the negated expected reward with an entropy bonus, where `rewards` has a value for each frame.

    With per-frame rewards the expectation is exact, so no episodes are sampled. The entropy keeps the probabilities
    from saturating: the optimal logit is a frame's expected reward divided by ENTROPY_TEMPERATURE.
    """
    p = logits.sigmoid()
    return -(p * rewards + ENTROPY_TEMPERATURE * (F.softplus(logits) - p * logits)).mean()
