"""Compares each CAN component with a direct implementation of its definition."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import eigh, subspace_angles
from scipy.special import expit

from ageline.schemas.methods.can import CanVariantSettings
from ageline.training.can.data import GenuinePairSampler, sample_trial_pairs
from ageline.training.can.metrics import compute_calibration_error, compute_verification_metrics, evaluate_retrieval
from ageline.training.can.model import AgeRegressor, FaceEmbeddings, PcaLdaProjection, ScoreCalibrator, from_log_age
from ageline.training.can.network import CoupledAutoEncoders
from ageline.training.features import l2_normalize


def create_random_labels(seed, photo_count=120):
    """Return the random generator, and a person index and an age for each photo."""
    rng = np.random.default_rng(seed)
    return rng, rng.integers(12, size=photo_count), rng.integers(0, 50, photo_count).astype(float)


def test_losses_match_paper_equations():
    settings = CanVariantSettings(identity=5, age=3, noise=2, bridge=4)
    network = CoupledAutoEncoders(6, settings, 0)
    inputs = torch.randn(2, 7, 6, generator=torch.Generator().manual_seed(0))
    for index, parameter in enumerate(network.parameters()):
        torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(index))
    weights = {name: value.detach().numpy() for name, value in network.weights.items()}
    biases = {name: value.detach().numpy() for name, value in network.biases.items()}
    # Branch 0 encodes the younger photo of each pair, and branch 1 the older photo.
    codes = [
        expit(inputs[branch].numpy() @ weights["encoder"][branch] + biases["encoder"][branch]) for branch in (0, 1)
    ]

    def compute_squared_distance(first, second):
        return np.square(np.asarray(first) - second).sum(axis=1).mean()

    def apply_layer(name, branch, values):
        return (values - 0.5) @ weights[name][branch][: values.shape[1]] + biases[name][branch]

    def apply_bridge(branch):
        return expit(apply_layer("bridge_out", branch, expit(apply_layer("bridge_in", branch, codes[branch][:, 5:8]))))

    expected_reconstruction_loss = sum(
        compute_squared_distance(inputs[branch], apply_layer("decoder", branch, codes[branch])) for branch in (0, 1)
    )
    expected_transfer_loss = compute_squared_distance(codes[0][:, :5], codes[1][:, :5])
    for branch in (0, 1):
        bridged_codes = apply_bridge(1 - branch)
        reconstructions = apply_layer("decoder", branch, np.hstack([codes[branch][:, :5], bridged_codes]))
        expected_transfer_loss += compute_squared_distance(codes[branch][:, 5:8], bridged_codes)
        expected_transfer_loss += compute_squared_distance(inputs[branch], reconstructions)
    assert network.compute_reconstruction_loss(inputs).item() == pytest.approx(expected_reconstruction_loss, rel=1e-4)
    transfer_loss = network.compute_transfer_loss(inputs, torch.zeros(2, 7), settings)
    transfer_loss.backward()
    assert transfer_loss.item() == pytest.approx(expected_transfer_loss, rel=1e-4)
    assert not network.weights["encoder"].grad[..., 8:].any()  # The transfer loss does not depend on the noise units.


@pytest.mark.parametrize("seed", range(5))
def test_genuine_pairs_are_same_person_photos_within_age_gap(seed):
    rng, person_indices, ages = create_random_labels(seed)
    mask = rng.random(120) < 0.7
    expected_pairs = {
        (younger, older)
        for younger in np.flatnonzero(mask)
        for older in np.flatnonzero(mask)
        if person_indices[younger] == person_indices[older] and 0 < ages[older] - ages[younger] <= 8
    }
    sampler = GenuinePairSampler(person_indices, ages, mask, 0, 8)
    pairs = sampler.sample_pairs(np.flatnonzero(sampler.pairable_mask).repeat(60), rng)
    assert set(zip(*pairs, strict=True)) == expected_pairs


@pytest.mark.parametrize("seed", range(5))
def test_trials_are_balanced_and_not_predictable_from_age(seed):
    _, person_indices, ages = create_random_labels(seed, 400)
    (first_rows, second_rows), is_genuine = sample_trial_pairs(person_indices, ages, np.arange(400) >= 40, 10, 5, seed)
    gaps_years = ages[second_rows] - ages[first_rows]
    assert is_genuine.tolist() == (person_indices[first_rows] == person_indices[second_rows]).tolist()
    assert is_genuine.mean() == 0.5
    assert min(first_rows.min(), second_rows.min()) >= 40
    assert gaps_years[is_genuine].min() >= 10
    assert abs(gaps_years[is_genuine].mean() - gaps_years[~is_genuine].mean()) < 0.2


@pytest.mark.parametrize("seed", range(5))
def test_retrieval_matches_sorted_gallery(seed):
    rng, person_indices, ages = create_random_labels(seed, 60)
    vectors = l2_normalize(rng.normal(size=(12, 5))[person_indices] + 0.7 * rng.normal(size=(60, 5)))
    probe_mask = np.arange(60) % 2 == 0
    results = evaluate_retrieval(FaceEmbeddings(vectors), person_indices, ages, probe_mask, np.ones(60, bool))
    for probe, metrics in results.iterrows():
        ranked_rows = [row for row in np.argsort(-vectors @ vectors[probe]) if row != probe]
        is_genuine = person_indices[ranked_rows] == person_indices[probe]
        precisions = is_genuine.cumsum() / np.arange(1, 60)
        expected = [100 * np.mean(precisions[is_genuine]) if is_genuine.any() else np.nan]
        for gap_years in (0, 10, 20):
            is_eligible = ~is_genuine | (np.abs(ages[ranked_rows] - ages[probe]) >= gap_years)
            matches = is_genuine[is_eligible]
            expected.append(100 * matches[0] if matches.any() else np.nan)
        assert metrics[["map", "rank1", "rank1_gap10", "rank1_gap20"]].tolist() == pytest.approx(expected, nan_ok=True)


def test_constant_embeddings_have_zero_rank1():
    _, person_indices, ages = create_random_labels(0)
    full_mask = np.ones(120, bool)
    results = evaluate_retrieval(FaceEmbeddings(np.ones((120, 2))), person_indices, ages, full_mask, full_mask)
    assert results["rank1"].max() == 0


def test_projection_without_shrinkage_is_fisher_lda():
    rng, person_indices, _ = create_random_labels(0, 300)
    person_offsets = rng.normal(size=(12, 20))[person_indices]
    features = (person_offsets + rng.normal(size=(300, 20)) @ rng.normal(size=(20, 20))).astype(np.float32)
    class_means = pd.DataFrame(features).groupby(person_indices).transform("mean").to_numpy()
    fisher_directions = eigh(np.cov(class_means.T), np.cov((features - class_means).T))[1][:, -11:]
    projection_matrix = PcaLdaProjection.fit(features, person_indices, 400, 100, 1e-9, 0.5).matrix
    assert projection_matrix.shape == (20, 11)
    assert subspace_angles(projection_matrix, fisher_directions).max() < 0.02


@pytest.mark.parametrize("photo_count", [15, 200])
def test_pca_keeps_highest_variance_directions(photo_count):
    rng, person_indices, _ = create_random_labels(0, photo_count)
    features = (rng.normal(size=(photo_count, 30)) * np.where(np.arange(30) < 4, 100, 1)).astype(np.float32)
    projection_matrix = PcaLdaProjection.fit(features, person_indices, 4, None, 1, 0.5).matrix
    assert subspace_angles(projection_matrix, np.eye(30)[:, :4]).max() < 0.1


def test_age_is_regressed_from_informative_code():
    rng, _, ages = create_random_labels(0)
    features = np.column_stack([np.log(ages + 3), 0.1 * rng.normal(size=120)]).astype(np.float32)
    assert from_log_age(AgeRegressor.fit(features, ages)(features)) == pytest.approx(ages, abs=0.5)


def test_fold_threshold_is_fitted_on_other_folds():
    trials = pd.DataFrame({"score": [0, 1, 10, 11.0], "same": [False, True] * 2, "fold": [0, 0, 1, 1]})
    assert compute_verification_metrics(trials, None) == {"accuracy": 50, "auc": 75, "f_score": 50}
    trials_with_missing_photos = pd.DataFrame(
        {"score": [0, 1, -np.inf] * 2, "same": [False, True, True] * 2, "fold": [0, 0, 0, 1, 1, 1]}
    )
    assert compute_verification_metrics(trials_with_missing_photos, None)["accuracy"] == pytest.approx(200 / 3)


def test_calibrator_is_calibrated_and_age_gap_aware():
    rng = np.random.default_rng(0)
    is_genuine = rng.random(60_000) < 0.1
    first_log_ages, second_log_ages = rng.uniform(1.5, 4, (2, 60_000))
    cosines = rng.normal(0.3 * is_genuine - 0.1 * np.abs(first_log_ages - second_log_ages), 0.1)
    calibrator = ScoreCalibrator.fit(
        cosines[::2], first_log_ages[::2], second_log_ages[::2], is_genuine[::2], age_aware=True
    )
    log_odds = calibrator.compute_log_odds(cosines[1::2], first_log_ages[1::2], second_log_ages[1::2])
    assert compute_calibration_error(log_odds, is_genuine[1::2]) < 1.5
    assert compute_calibration_error(log_odds + 4, is_genuine[1::2]) > 8
    boundary_log_odds = calibrator.compute_log_odds(np.array([0.15, -0.05]), np.array([2, 2.0]), np.array([2, 4.0]))
    assert boundary_log_odds == pytest.approx([0, 0], abs=0.4)
    cosine_calibrator = ScoreCalibrator.fit(cosines, first_log_ages, second_log_ages, is_genuine, age_aware=False)
    assert np.ptp(cosine_calibrator.compute_log_odds(np.full(9, 0.2), first_log_ages[:9], second_log_ages[:9])) == 0
