"""The neighbor-selection policy and its environment.

An episode covers one frame. It has one step for each neighbor of the previous frame, and each step may swap one
candidate into the current frame's K neighbors. In episode arrays, axis 0 is the episode and axis 1 is the age group:
young, then old. A slot is an index into an age group's candidate pool.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .data import FaceSequence
from .directions import find_lowest_cost_indices
from .gallery import CANDIDATES_PER_NEIGHBOR, AgingGallery, FaceDescriptors
from .model import AgingRequest

REWARD_EPSILON = 0.5
EVICTION_COST_OFFSET = 1e6  # Subtracted from the cost of a retained neighbor, so that it is evicted last.
# Nearly all swaps lower the reward at first. Unless the pointer outputs learn faster than the no-op logit, the policy
# stops exploring.
POINTER_GAIN = 10


class CandidatePools(NamedTuple):
    """The 4K lowest-cost photos for each frame and age group, in ascending order of cost."""

    gallery_indices: np.ndarray
    normalized_costs: np.ndarray
    """The candidates' costs, rescaled so that the K-th is 0 and the last is 1."""
    pooled_features: np.ndarray
    """The pooled features of the frames themselves."""

    @classmethod
    def from_costs(cls, costs: np.ndarray, descriptors: FaceDescriptors, neighbor_count: int) -> CandidatePools:
        indices = find_lowest_cost_indices(costs, CANDIDATES_PER_NEIGHBOR * neighbor_count)
        sorted_costs = np.take_along_axis(costs, indices, -1)
        kth_costs = sorted_costs[..., neighbor_count - 1, None]
        normalized_costs = (sorted_costs - kth_costs) / (sorted_costs[..., -1:] - kth_costs).clip(1e-3)
        return cls(indices, normalized_costs, descriptors.pooled_features)

    @classmethod
    def from_clip(
        cls, gallery: AgingGallery, clip: FaceSequence, request: AgingRequest
    ) -> tuple[CandidatePools, np.ndarray]:
        """Return the pools of `clip`, which exclude its own person, and the costs of all gallery photos."""
        descriptors = gallery.describe_faces(clip.frames)
        costs = gallery.compute_costs(descriptors, request, gallery.exclude_people([clip]))
        return cls.from_costs(costs, descriptors, gallery.neighbor_count), costs

    def select_frames(self, frame_indices: np.ndarray | np.integer | slice) -> CandidatePools:
        return CandidatePools(*(values[frame_indices] for values in self))

    @property
    def nearest_neighbors(self) -> np.ndarray:
        return self.gallery_indices[..., : self.gallery_indices.shape[-1] // CANDIDATES_PER_NEIGHBOR]


class EpisodeState(NamedTuple):
    """The policy's input at one step."""

    context: np.ndarray
    """The difference between the two frames, the step's neighbor, the selected and the pool's costs, and the mask."""
    slot_features: np.ndarray
    """Per slot: whether it holds the step's neighbor, its cost minus the cost to be evicted, and their product."""
    mask: np.ndarray
    """True for the slots that can still be selected."""


class EpisodeBatch:
    """A batch of episodes, each of which starts from its frame's K nearest neighbors."""

    def __init__(
        self,
        gallery_descriptors: FaceDescriptors,
        pools: CandidatePools,
        previous_features: np.ndarray,
        previous_neighbors: np.ndarray,
    ) -> None:
        self._gallery_descriptors = gallery_descriptors
        self._pools = pools
        self._previous_neighbors = previous_neighbors
        episode_count, _, self._neighbor_count = previous_neighbors.shape
        self._episode_indices = np.arange(episode_count)
        self._feature_delta = pools.pooled_features - previous_features
        self.step_count = 2 * self._neighbor_count
        self._selected_slots = np.tile(np.arange(self._neighbor_count), (episode_count, 2, 1))
        self._selected_costs = pools.normalized_costs[..., : self._neighbor_count].copy()
        self._action_mask = np.ones(pools.gallery_indices.shape, bool)
        self._action_mask[..., : self._neighbor_count] = False
        self._retained_mask = (pools.nearest_neighbors[..., None] == previous_neighbors[..., None, :]).any(axis=-1)
        sketches = gallery_descriptors.sketches
        group_deltas = sketches[pools.nearest_neighbors].sum(axis=2) - sketches[previous_neighbors].sum(axis=2)
        self._direction_delta = group_deltas[:, 1] - group_deltas[:, 0]

    @property
    def neighbor_sets(self) -> np.ndarray:
        """The gallery indices of the neighbors that are currently selected."""
        return np.take_along_axis(self._pools.gallery_indices, np.sort(self._selected_slots), -1)

    def get_state(self, step: int) -> EpisodeState:
        neighbor_index, age_group = divmod(step, 2)
        step_neighbors = self._previous_neighbors[:, age_group, neighbor_index]
        pool_costs = self._pools.normalized_costs[:, age_group]
        mask = self._action_mask[:, age_group]
        context = (
            self._feature_delta,
            self._gallery_descriptors.pooled_features[step_neighbors],
            self._selected_costs.reshape(len(mask), -1),
            pool_costs,
            mask,
        )
        eviction_indices = self._find_eviction_indices(age_group)
        cost_increases = pool_costs - self._selected_costs[self._episode_indices, age_group, eviction_indices, None]
        is_step_neighbor = self._pools.gallery_indices[:, age_group] == step_neighbors[:, None]
        slot_features = np.stack(
            [is_step_neighbor, cost_increases, is_step_neighbor * cost_increases], axis=1, dtype=np.float32
        )
        return EpisodeState(np.concatenate(context, axis=1, dtype=np.float32), slot_features, mask.copy())

    def apply_actions(self, step: int, actions: np.ndarray) -> None:
        """Apply one action per episode: a slot to swap in, or the pool size for a no-op.

        The direction is updated incrementally, from the two swapped photos alone.
        """
        age_group = step % 2
        episodes = np.flatnonzero(actions < CANDIDATES_PER_NEIGHBOR * self._neighbor_count)
        if not episodes.size:
            return
        slots = actions[episodes]
        eviction_indices = self._find_eviction_indices(age_group)[episodes]
        gallery_indices = self._pools.gallery_indices[:, age_group]
        added_photos = gallery_indices[episodes, slots]
        evicted_photos = gallery_indices[episodes, self._selected_slots[episodes, age_group, eviction_indices]]
        sketches = self._gallery_descriptors.sketches
        self._direction_delta[episodes] += (2 * age_group - 1) * (sketches[added_photos] - sketches[evicted_photos])
        self._selected_slots[episodes, age_group, eviction_indices] = slots
        self._retained_mask[episodes, age_group, eviction_indices] = True
        added_costs = self._pools.normalized_costs[episodes, age_group, slots]
        self._selected_costs[episodes, age_group, eviction_indices] = added_costs
        self._action_mask[episodes, age_group, slots] = False

    def compute_reward(self, fit_weight: float) -> np.ndarray:
        """Return 1 / (change in direction + REWARD_EPSILON), minus `fit_weight` times the mean neighbor cost.

        The change is normalized by the sampling noise of a mean of K faces, so one epsilon suits every K.
        """
        distances = np.sqrt(np.einsum("ij,ij->i", self._direction_delta, self._direction_delta) / self.step_count)
        return 1 / (distances + REWARD_EPSILON) - fit_weight * self._selected_costs.mean(axis=(1, 2))

    def _find_eviction_indices(self, age_group: int) -> np.ndarray:
        """Return the index of each episode's highest-cost neighbor.

        The previous frame's neighbors and swapped-in photos are evicted last; otherwise each swap would undo another.
        """
        offsets = EVICTION_COST_OFFSET * self._retained_mask[:, age_group].astype(float)
        return (self._selected_costs[:, age_group] - offsets).argmax(axis=1)


class NeighborPolicy(nn.Module):
    """A small multilayer perceptron that selects a swap. It always runs on the CPU.

    The paper's network has one output per slot, so it cannot select the step's neighbor independently of its slot.
    This one adds three pointer outputs, which weight `EpisodeState.slot_features`.
    """

    def __init__(self, gallery: AgingGallery, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        pool_size = CANDIDATES_PER_NEIGHBOR * gallery.neighbor_count
        input_size = 2 * (gallery.descriptors.pooled_features.shape[1] + gallery.neighbor_count + pool_size)
        self.layers = nn.Sequential(
            *(layer for sizes in pairwise((input_size, *hidden_sizes)) for layer in (nn.Linear(*sizes), nn.Tanh()))
        )
        self.out = nn.Linear(hidden_sizes[-1], pool_size + 4)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)
        self._no_op_logit_bias = float(np.log(pool_size))

    def forward(self, state: EpisodeState) -> Tensor:
        """Return one logit per slot, followed by the no-op logit."""
        context, slot_features, mask = map(torch.from_numpy, state)
        slot_logits, no_op_logit, pointer = self.out(self.layers(context)).split([mask.shape[1], 1, 3], dim=1)
        logits = torch.where(mask, slot_logits + POINTER_GAIN * (pointer[:, None] @ slot_features)[:, 0], -torch.inf)
        return torch.cat([logits, no_op_logit + self._no_op_logit_bias], dim=1)

    @torch.inference_mode()
    def run_episodes(self, episodes: EpisodeBatch) -> EpisodeBatch:
        """Apply the greedy action at every step of `episodes`, in place, and return them."""
        for step in range(episodes.step_count):
            episodes.apply_actions(step, self(episodes.get_state(step)).argmax(dim=1).numpy())
        return episodes


class NeighborSelector:
    """Selects the neighbors of one clip's frames, in order. If `policy` is None, they are the K nearest."""

    def __init__(self, gallery_descriptors: FaceDescriptors, policy: NeighborPolicy | None) -> None:
        self._gallery_descriptors = gallery_descriptors
        self._policy = policy
        self._previous: tuple[np.ndarray, np.ndarray] | None = None
        """The pooled features and the neighbors of the previous frame."""

    def select_neighbors(self, pools: CandidatePools) -> np.ndarray:
        neighbors_by_frame = []
        for frame_index in range(len(pools.gallery_indices)):
            frame_pools = pools.select_frames(slice(frame_index, frame_index + 1))
            neighbors = frame_pools.nearest_neighbors
            if self._policy and self._previous:
                episodes = EpisodeBatch(self._gallery_descriptors, frame_pools, *self._previous)
                neighbors = self._policy.run_episodes(episodes).neighbor_sets
            self._previous = frame_pools.pooled_features, neighbors
            neighbors_by_frame.append(neighbors)
        return np.concatenate(neighbors_by_frame)
