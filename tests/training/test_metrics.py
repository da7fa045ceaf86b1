import numpy as np
import pandas as pd
import pytest

from ageline.schemas.methods.shared_settings import ScoringSettings
from ageline.training.metrics import bootstrap_metric, compute_age_metrics


def score_estimates(age_ranges, estimates):
    records = pd.DataFrame(age_ranges, columns=["age_min", "age_max"]).assign(
        age=np.nan, group=range(len(age_ranges)), sha256="0"
    )
    return compute_age_metrics(records, np.array(estimates), np.full(len(age_ranges), 20.0), ScoringSettings())


def test_scores_match_reference_values():
    metrics = score_estimates([(2, 2), (10, 14), (12, 12), (60, 94)], [3, 13, 21, 70])
    # The errors are 1, 1 and 9 years. The age groups 0-4, 10-14 and 60+ have F-scores of 1, 2/3 and 1.
    expected = {"mae": 11 / 3, "baseline_mae": 34 / 3, "cs5": 200 / 3, "f_score": 800 / 9, "n": 4, "n_mae": 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert metrics["mae_low"] <= metrics["mae"] <= metrics["mae_high"]


def test_wide_ranges_count_only_in_f_score():
    metrics = score_estimates([(20, 39), (20, 39), (40, 59)], [21, 38, 30])
    assert "mae" not in metrics
    assert metrics["f_score"] == pytest.approx(200 / 3, abs=1e-3)


def test_fingerprint_depends_on_test_set_not_estimates():
    cases = (([(2, 2)], [3]), ([(2, 2)], [9]), ([(3, 3)], [3]))
    fingerprints = [score_estimates(age_ranges, estimates)["test_fingerprint"] for age_ranges, estimates in cases]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_repeated_people_do_not_narrow_interval():
    errors = np.random.default_rng(0).exponential(4, 100)
    groups = np.arange(100)
    interval = bootstrap_metric("mae", lambda weights: np.average(errors, weights=weights), groups, 0)
    interval_with_repeats = bootstrap_metric(
        "mae", lambda weights: np.average(errors.repeat(9), weights=weights), groups.repeat(9), 0
    )
    assert interval_with_repeats == pytest.approx(interval)
    assert interval["mae_high"] - interval["mae_low"] == pytest.approx(2 * 1.96 * errors.std() / 10, rel=0.1)
