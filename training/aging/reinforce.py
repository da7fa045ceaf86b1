"""Trains the neighbor policy with REINFORCE on pairs of frames."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...datasets.hashing import hash_bytes
from ...schemas.methods.aging import NON_TRAINING_SETTINGS, AgingSettings
from ..loop import CheckpointStore, TrainingConfig, TrainingResult, TrainingTask, create_batch_rng, run_training_loop
from .data import FaceSequence
from .gallery import AgingGallery
from .policy import CandidatePools, EpisodeBatch, EpisodeState, NeighborPolicy

EPISODES_PER_EPOCH = 256
EPISODE_BATCH_SIZE = 16
VALIDATION_EPISODES = 32
MAX_POLICY_TRAINING_CLIPS = 32
# A trained policy retains neighbors over many frames, so an episode's previous neighbors are up to this old.
MAX_NEIGHBOR_LAG_FRAMES = 50
POLICY_AGE_GAP_YEARS = 25
REJUVENATION_MIN_AGE = 50  # Training clips of this age or more get a younger target age instead of an older one.


class NeighborPolicyTrainer:
    """Trains policies on sets of clips, and caches each clip's candidate pools between them."""

    def __init__(self, gallery: AgingGallery, settings: AgingSettings, checkpoints: CheckpointStore) -> None:
        self._gallery = gallery
        self._seed = settings.seed
        self._settings = settings.policy
        self._checkpoints = checkpoints
        self._pools_by_key: dict[str, CandidatePools] = {}
        self._cache_key = settings.model_dump(exclude={"fast", *NON_TRAINING_SETTINGS})

    def fit(self, clips: Sequence[FaceSequence]) -> TrainingResult[NeighborPolicy] | None:
        """Return a policy trained on `clips`, or None if they show fewer than two people.

        A tenth of the people, and at least one, are held out to select the epoch.
        """
        groups = sorted({clip.record.group for clip in clips})
        if len(groups) < 2:
            return None
        settings = self._settings
        val_groups = groups[: max(1, len(groups) // 10)]
        train_pools = [self._get_pools(clip) for clip in clips if clip.record.group not in val_groups]
        val_pools = [self._get_pools(clip) for clip in clips if clip.record.group in val_groups]
        torch.manual_seed(self._seed)
        policy = NeighborPolicy(self._gallery, settings.hidden)

        def compute_batch_loss(indices: np.ndarray) -> Tensor:
            rng = create_batch_rng()
            return self._compute_loss(policy, self._sample_episodes(train_pools, len(indices), rng), rng)

        def compute_validation_error() -> float:
            episodes = self._sample_episodes(val_pools, VALIDATION_EPISODES, np.random.default_rng(0))
            return -float(policy.run_episodes(episodes).compute_reward(settings.fit_weight).mean())

        optimizer = torch.optim.Adam([{"params": policy.parameters(), "peak": settings.learning_rate}])
        pool_hashes = [
            [hash_bytes(pools.gallery_indices.tobytes()) for pools in split] for split in (train_pools, val_pools)
        ]
        task = TrainingTask(
            np.ones(EPISODES_PER_EPOCH, bool), compute_batch_loss, compute_validation_error, pool_hashes
        )
        config = TrainingConfig(
            optimizer=optimizer,
            batch_size=EPISODE_BATCH_SIZE,
            epochs=settings.epochs,
            seed=self._seed,
            cache_key=self._cache_key,
        )
        return run_training_loop(policy, task, config, self._checkpoints)

    def _get_pools(self, clip: FaceSequence) -> CandidatePools:
        key = clip.record.key
        if key not in self._pools_by_key:
            years = POLICY_AGE_GAP_YEARS if clip.record.age < REJUVENATION_MIN_AGE else -POLICY_AGE_GAP_YEARS
            self._pools_by_key[key], _ = CandidatePools.from_clip(self._gallery, clip, clip.create_request(years))
        return self._pools_by_key[key]

    def _sample_episodes(self, clip_pools: list[CandidatePools], count: int, rng: np.random.Generator) -> EpisodeBatch:
        episodes = []
        for clip_index in rng.integers(len(clip_pools), size=count):
            pools = clip_pools[clip_index]
            frame_index = rng.integers(1, len(pools.gallery_indices))
            lagged_index = max(0, frame_index - round(MAX_NEIGHBOR_LAG_FRAMES ** rng.random()))
            episodes.append(
                (
                    *pools.select_frames(frame_index),
                    pools.pooled_features[frame_index - 1],
                    pools.nearest_neighbors[lagged_index],
                )
            )
        *pool_fields, previous_features, previous_neighbors = map(np.stack, zip(*episodes, strict=True))
        return EpisodeBatch(
            self._gallery.descriptors, CandidatePools(*pool_fields), previous_features, previous_neighbors
        )

    def _compute_loss(self, policy: NeighborPolicy, episodes: EpisodeBatch, rng: np.random.Generator) -> Tensor:
        """Return the REINFORCE loss. Actions are sampled without gradients; one forward pass then covers all steps."""
        states = []
        actions = []
        rewards = [episodes.compute_reward(self._settings.fit_weight)]
        for step in range(episodes.step_count):
            states.append(episodes.get_state(step))
            with torch.inference_mode():
                cdf = policy(states[-1]).softmax(dim=1).numpy().cumsum(axis=1)
            actions.append((cdf <= cdf[:, -1:] * rng.random((len(cdf), 1))).sum(axis=1))
            episodes.apply_actions(step, actions[-1])
            rewards.append(episodes.compute_reward(self._settings.fit_weight))
        advantages = compute_advantages(np.array(rewards), self._settings.discount).ravel()
        logits = policy(EpisodeState(*map(np.concatenate, zip(*states, strict=True))))
        negative_log_probabilities = torch.nn.functional.cross_entropy(
            logits, torch.from_numpy(np.concatenate(actions)), reduction="none"
        )
        return (negative_log_probabilities * torch.from_numpy(advantages / (advantages.std() + 1e-9))).mean()


def compute_advantages(rewards: np.ndarray, discount: float) -> np.ndarray:
    """Return each step's discounted return, minus the return of taking only no-op actions from that step on.

    Row 0 of `rewards` is the reward before the first step.
    """
    advantages = np.empty_like(rewards[1:], np.float32)
    returns = 0.0
    discount_sum = 0.0
    for step in reversed(range(len(advantages))):
        returns = rewards[step + 1].astype(float) + discount * returns
        discount_sum = 1 + discount * discount_sum
        advantages[step] = returns - discount_sum * rewards[step].astype(float)
    return advantages
