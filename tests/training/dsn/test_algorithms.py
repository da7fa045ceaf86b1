"""Compares each optimized DSN algorithm with a direct implementation of its definition."""

import math
from itertools import combinations, pairwise, permutations, product

import numpy as np
import pytest
import torch

from ageline.schemas.methods.dsn import DsnVariantSettings
from ageline.training.dsn import losses
from ageline.training.dsn.features import FrameFeatures
from ageline.training.dsn.losses import SummaryRewards
from ageline.training.dsn.policy import SummaryPolicy
from ageline.training.dsn.shots import detect_shot_bounds, segment_features, solve_knapsack


def create_shot_features(rng, shot_lengths, feature_width=6, noise_sd=0.3):
    """Return frame features that are a random mean for each shot, plus Gaussian noise."""
    means = rng.normal(size=(len(shot_lengths), feature_width)).repeat(shot_lengths, axis=0)
    return FrameFeatures(means + rng.normal(0, noise_sd, means.shape))


@pytest.mark.parametrize("seed", range(20))
def test_knapsack_is_optimal(seed):
    rng = np.random.default_rng(seed)
    values = rng.random(9)
    lengths = rng.integers(1, 30, 9)
    capacity = int(rng.integers(0, 70))
    all_masks = map(np.array, product((False, True), repeat=9))
    feasible_masks = (mask for mask in all_masks if lengths[mask].sum() <= capacity)
    expected = max(feasible_masks, key=lambda mask: values[mask].sum())
    assert solve_knapsack(values, lengths, capacity).tolist() == expected.tolist()


def test_knapsack_tie_prefers_earlier_shot():
    assert solve_knapsack(np.ones(4), np.full(4, 5), 12).tolist() == [True, True, False, False]


@pytest.mark.parametrize("seed", range(30))
def test_segmentation_finds_kts_optimum(seed):
    rng = np.random.default_rng(seed)
    features = create_shot_features(rng, [3, 2, 4, 2], noise_sd=rng.uniform(0.1, 2)).features
    cut_cost = rng.choice([0.05, 0.2, 0.5, 2])
    min_length, max_length = [(1, 11), (2, 11), (2, 4)][seed % 3]

    def compute_objective(bounds):
        shots = [features[start:end] for start, end in pairwise(bounds)]
        scatter = sum(np.square(shot - shot.mean(axis=0)).sum() for shot in shots)
        cut_count = len(bounds) - 2
        return scatter + (cut_count and cut_cost * cut_count * (math.log(11 / cut_count) + 1))

    all_bounds = ((0, *cuts, 11) for cut_count in range(11) for cuts in combinations(range(1, 11), cut_count))
    feasible_bounds = (
        bounds
        for bounds in all_bounds
        if all(min_length <= end - start <= max_length for start, end in pairwise(bounds))
    )
    expected = min(feasible_bounds, key=compute_objective)
    assert tuple(segment_features(features, cut_cost, min_length, max_length)) == expected


def test_segmentation_handles_hour_long_video():
    rng = np.random.default_rng(0)
    shot_lengths = rng.integers(5, 30, 420)
    features = create_shot_features(rng, shot_lengths, 64).features
    assert detect_shot_bounds(features, 0.35, 0.15).tolist() == [0, *shot_lengths.cumsum()]


@pytest.mark.parametrize("frame_count", [2, 8, 13, 27, 61, 500])
def test_static_video_has_shots_within_summary_budget(frame_count):
    shot_lengths = np.diff(detect_shot_bounds(FrameFeatures(np.ones((frame_count, 4))).features, 0.35, 0.15))
    assert shot_lengths.sum() == frame_count
    assert 0 < shot_lengths.min() <= shot_lengths.max() <= max(1, 0.15 * frame_count)


@pytest.mark.parametrize("near_frames", [20, 3, None])
@pytest.mark.parametrize("frame_count", [2, 15, 90])
def test_rewards_match_paper_equations(near_frames, frame_count):
    rng = np.random.default_rng(frame_count)
    frames = create_shot_features(rng, [frame_count // 2, frame_count - frame_count // 2])
    features = frames.features
    actions = np.vstack([rng.random((4, frame_count)) < [[0], [0.05], [0.5], [1]], np.arange(frame_count) == 1])
    rewards = SummaryRewards(frames, near_frames)
    for mask, diversity, representativeness in zip(
        actions, rewards.compute_diversity(actions), rewards.compute_representativeness(actions), strict=True
    ):
        selected_rows = np.flatnonzero(mask)
        dissimilarities = [
            1 if abs(first - second) > (near_frames or frame_count) else 1 - features[first] @ features[second]
            for first, second in permutations(selected_rows, 2)
        ]
        assert diversity == pytest.approx(np.mean(dissimilarities) if dissimilarities else 0, abs=1e-5)
        nearest_distances = (
            [min(np.linalg.norm(frame - features[row]) for row in selected_rows) for frame in features]
            if len(selected_rows)
            else math.inf
        )
        assert representativeness == pytest.approx(np.exp(-np.mean(nearest_distances)), abs=1e-4)


def test_reinforce_estimates_expected_reward_gradient():
    logits = torch.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    all_actions = torch.tensor([*product((False, True), repeat=3)])
    probabilities = torch.where(all_actions, logits.sigmoid(), 1 - logits.sigmoid()).prod(dim=1)
    rewards = torch.rand(8, generator=torch.Generator().manual_seed(0))
    mean_loss = sum(
        probability.item() * losses.compute_reinforce_loss(logits, actions[None], reward[None], torch.tensor(0.4))
        for probability, actions, reward in zip(probabilities, all_actions, rewards, strict=True)
    )
    (gradient,) = torch.autograd.grad(mean_loss, logits)
    (expected_gradient,) = torch.autograd.grad(-(probabilities @ rewards), logits)
    assert gradient == pytest.approx(expected_gradient, abs=1e-6)
    saturated_loss = losses.compute_reinforce_loss(logits + 50, all_actions, 0 * rewards, torch.tensor(0.0))
    assert saturated_loss.item() == pytest.approx(0.01 * 0.25)
    assert losses.update_reward_baseline(torch.tensor(1.0), torch.tensor([2.0, 4.0])) == pytest.approx(1.2)


def test_optimal_logit_is_reward_over_temperature():
    rewards = torch.tensor([-2.0, 0.3, 1.0])
    logits = (rewards / losses.ENTROPY_TEMPERATURE).requires_grad_()
    (gradient,) = torch.autograd.grad(losses.compute_expected_reward_loss(logits, rewards), logits)
    assert gradient == pytest.approx([0] * 3, abs=1e-7)


def test_paper_network_has_published_parameter_count():
    policy = SummaryPolicy(FrameFeatures(np.ones((2, 1024))), DsnVariantSettings(), 0, "cpu")
    assert round(sum(weight.numel() for weight in policy.parameters()), -3) == 2_626_000


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("frame_count", [73, 136, 137, 300])
def test_windowed_gradient_matches_whole_video(cell, frame_count):
    frames = create_shot_features(np.random.default_rng(0), [frame_count // 2, frame_count - frame_count // 2], 32, 1)
    output_gradient = torch.randn(frame_count, generator=torch.Generator().manual_seed(0))
    gradients = []
    for window_frames in (64, None):
        policy = SummaryPolicy(frames, DsnVariantSettings(cell=cell, hidden=16), 0, "cpu")
        loss = policy(frames, window_frames) @ output_gradient
        rnn_gradients = torch.autograd.grad(loss, list(policy.ways.parameters()))
        gradients.append(torch.cat([gradient.ravel() for gradient in rnn_gradients]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.999
