"""Computes age metrics with bootstrap intervals and baselines, and writes per-sample test results.

The F-scores take sample weights, so that evaluation and `diff` can both bootstrap them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.file_io import write_bytes, write_json
from ..datasets.hashing import hash_json, hash_sample_key
from ..schemas.methods.base import SEED_SD_SUFFIX
from ..schemas.methods.shared_settings import ScoringSettings

MAX_NARROW_RANGE_YEARS = 10
BOOTSTRAP_RESAMPLE_COUNT = 2000
ESTIMATE_LABEL_COLUMNS = ["source", "key", "sha256", "group", "age", "age_min", "age_max", "gender", "population"]
BREAKDOWN_BIN_YEARS = 10


def compute_macro_f_score(true_classes: np.ndarray, predicted_classes: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean F-score, in percent, over the classes that occur in `true_classes`."""
    class_count = max(true_classes.max(), predicted_classes.max()) + 1
    true_positives = np.bincount(true_classes, weights * (true_classes == predicted_classes), class_count)
    actual_positives = np.bincount(true_classes, weights, class_count)
    predicted_positives = np.bincount(predicted_classes, weights, class_count)
    is_present = actual_positives > 0
    return float(100 * np.mean(2 * true_positives[is_present] / (actual_positives + predicted_positives)[is_present]))


def compute_pair_f_score(
    true_positives: np.ndarray, predicted_positives: np.ndarray, actual_positives: np.ndarray, weights: np.ndarray
) -> float:
    """Return the F-score, in percent, of the weighted sums of per-sample pair counts."""
    return float(200 * (weights @ true_positives) / max(weights @ predicted_positives + weights @ actual_positives, 1))


def iter_bootstrap_weights(groups: np.ndarray, resample_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield the sample weights of each bootstrap resample.

    Whole `groups` are resampled, because one person's errors are correlated.
    """
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(group_ids)
    rng = np.random.default_rng(seed)
    return (
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)[group_indices]
        for _ in range(resample_count)
    )


def is_narrow_age_range(age_min: Any, age_max: Any) -> Any:
    """Return, elementwise, whether a range is narrow enough to measure an error against its midpoint."""
    return age_max - age_min <= MAX_NARROW_RANGE_YEARS


def compute_age_errors(records: pd.DataFrame, estimates: np.ndarray) -> np.ndarray:
    """Return the absolute error in years against each age or range midpoint, or NaN for a wide range."""
    age, age_min, age_max = (records[name].to_numpy(float) for name in ("age", "age_min", "age_max"))
    target_ages = np.where(np.isnan(age), (age_min + age_max) / 2, age)
    return np.where(is_narrow_age_range(age_min, age_max), np.abs(estimates - target_ages), np.nan)


def compute_validation_error(records: pd.DataFrame, estimates: np.ndarray) -> float:
    """Return the MAE by which an epoch is selected. The error for a wide range is the distance to that range."""
    errors = compute_age_errors(records, estimates)
    clipped_estimates = estimates.clip(records["age_min"], records["age_max"])
    return float(np.where(np.isnan(errors), np.abs(estimates - clipped_estimates), errors).mean())


def compute_age_metrics(
    records: pd.DataFrame, estimates: np.ndarray, baseline_estimates: np.ndarray, settings: ScoringSettings
) -> dict[str, Any]:
    """Return the MAE and F-score with their intervals and baselines, CS(5), and a description of the test set."""
    errors = compute_age_errors(records, estimates)
    groups = records["group"].to_numpy()
    scores: dict[str, Any] = compute_mean_with_interval("mae", errors, groups, settings.seed)
    if scores:
        errors = errors[~np.isnan(errors)]
        scores["baseline_mae"] = np.nanmean(compute_age_errors(records, baseline_estimates))
        scores["cs5"] = 100 * np.mean(errors <= 5)
    true_bins, estimated_bins = assign_age_groups(records, estimates, settings.age_groups)
    scores |= bootstrap_metric(
        "f_score", lambda weights: compute_macro_f_score(true_bins, estimated_bins, weights), groups, settings.seed
    )
    scores["baseline_f_score"] = compute_macro_f_score(
        *assign_age_groups(records, baseline_estimates, settings.age_groups), np.ones(len(true_bins))
    )
    return round_metrics(scores) | describe_test_set(records)


def round_metrics(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: round(float(value), 3) for name, value in scores.items()}


def describe_test_set(records: pd.DataFrame) -> dict[str, Any]:
    """Return the sample count `n` and `test_fingerprint`, plus `n_mae` if the MAE omits some wide ranges."""
    is_narrow = is_narrow_age_range(records["age_min"], records["age_max"])
    counts = {"n": len(records)}
    if not is_narrow.all():
        counts["n_mae"] = int(is_narrow.sum())
    test_rows = sorted(zip(*(records[name].tolist() for name in ("sha256", "age_min", "age_max")), strict=True))
    return counts | {"test_fingerprint": hash_json(test_rows)[:12]}


def compute_mean_with_interval(name: str, values: np.ndarray, groups: np.ndarray, seed: int) -> dict[str, float]:
    """Return the mean of the non-NaN `values` as `bootstrap_metric` does, or an empty dictionary if all are NaN."""
    is_valid = ~np.isnan(values)
    if not is_valid.any():
        return {}
    valid_values = values[is_valid]
    return bootstrap_metric(name, lambda weights: valid_values @ weights / weights.sum(), groups[is_valid], seed)


def assign_age_groups(
    records: pd.DataFrame, estimates: np.ndarray, bin_edges: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the estimated age bins. If a label spans several, an estimate in any of them is correct."""
    estimated_bins = np.digitize(np.round(estimates), bin_edges)
    true_bins = estimated_bins.clip(*(np.digitize(records[name], bin_edges) for name in ("age_min", "age_max")))
    return true_bins, estimated_bins


def compute_seed_deviations(scores_by_seed: Iterable[dict[str, float]]) -> dict[str, Any]:
    """Return the standard deviation across seeds of each score that has at least two values."""
    deviations = pd.DataFrame(scores_by_seed).std().dropna()
    return round_metrics({f"{name}{SEED_SD_SUFFIX}": deviation for name, deviation in deviations.items()})


def compute_point_metrics(records: pd.DataFrame, estimates: np.ndarray, settings: ScoringSettings) -> dict[str, float]:
    """Return the MAE and the F-score, without intervals."""
    true_bins, estimated_bins = assign_age_groups(records, estimates, settings.age_groups)
    errors = pd.Series(compute_age_errors(records, estimates))
    f_score = compute_macro_f_score(true_bins, estimated_bins, np.ones(len(true_bins)))
    return {"mae": float(errors.mean()), "f_score": f_score}


def bootstrap_metric(
    name: str, compute_score: Callable[[np.ndarray], Any], groups: np.ndarray, seed: int
) -> dict[str, float]:
    """Return a score as `name`, with its 95% bootstrap interval as `<name>_low` and `<name>_high`.

    `compute_score` takes sample weights. A single group has no between-group variance, and gets no interval.
    """
    scores = {name: compute_score(np.ones(len(groups)))}
    if len(set(groups)) > 1:
        resampled_scores = list(map(compute_score, iter_bootstrap_weights(groups, BOOTSTRAP_RESAMPLE_COUNT, seed)))
        scores[f"{name}_low"], scores[f"{name}_high"] = np.percentile(resampled_scores, (2.5, 97.5))
    return scores


def create_estimate_table(
    test_records: pd.DataFrame, estimates: np.ndarray, train_records: pd.DataFrame
) -> pd.DataFrame:
    """Return the labels of `test_records`, each with its `estimate`, its `error_years` and the baseline's `guess`.

    The baseline is the median age of `train_records`, restricted to the same source if it occurs there. Without
    training records, it is the median of `test_records`, which is the best constant.
    """
    if train_records.empty:
        train_records = test_records
    ages = pd.Series((train_records["age_min"] + train_records["age_max"]) / 2)
    median_by_source = ages.groupby(train_records["source"]).median()
    baseline_estimates = median_by_source.reindex(test_records["source"]).fillna(ages.median())
    return test_records.loc[:, ESTIMATE_LABEL_COLUMNS].assign(
        estimate=estimates.astype(float),
        error_years=compute_age_errors(test_records, estimates),
        guess=baseline_estimates.to_numpy(),
    )


def write_sample_results(
    path: Path, tables: Iterable[pd.DataFrame], columns: list[str], float_format: str
) -> pd.DataFrame:
    """Write and return a CSV table of each test sample's `set`, hashed `key`, `group` and `columns`.

    The file is committed to Git, so it must not identify anyone.
    """
    table = pd.concat([*tables] or [pd.DataFrame()]).reindex(columns=["set", "key", "group", *columns])
    # A group id is a hash of a person's name, which could confirm a guessed name. Use the group's smallest key instead.
    table = table.assign(group=table.groupby(["set", "group"])["key"].transform("min")).sort_values(["set", "key"])
    write_bytes(path, table.to_csv(index=False, float_format=float_format, lineterminator="\n").encode())
    return table


def average_errors_per_face(table: pd.DataFrame) -> pd.DataFrame:
    """Return one row per `key`, with `error_years` averaged over that key's rows, which are one per seed."""
    return table.assign(error_years=table.groupby("key")["error_years"].transform("mean")).drop_duplicates("key")


def write_age_error_details(
    output_directory: Path, estimate_tables: dict[str, pd.DataFrame], settings: ScoringSettings
) -> None:
    """Write `errors.csv`, and the MAE by age, gender and population as `by_<label>.json`.

    `estimate_tables` are results of `create_estimate_table`, by the name of their test set in the metrics.
    """
    tables = {set_name: _add_age_group_columns(table, settings) for set_name, table in estimate_tables.items()}
    keyed_tables = (table.assign(set=set_name, key=hash_sample_keys(table)) for set_name, table in tables.items())
    columns = ["error_years", "spread_years", "true_bin", "estimated_bin"]
    write_sample_results(output_directory / "errors.csv", keyed_tables, columns, "%.2f")
    for label in ("age", "gender", "population"):
        points = [
            {"set": set_name} | point
            for set_name, table in tables.items()
            for point in _iter_errors_by_label(table, label, settings.seed)
        ]
        write_json(output_directory / f"by_{label}.json", points)


def hash_sample_keys(records: pd.DataFrame) -> list[str]:
    return [hash_sample_key(key, checksum) for key, checksum in zip(records["key"], records["sha256"], strict=True)]


def _add_age_group_columns(table: pd.DataFrame, settings: ScoringSettings) -> pd.DataFrame:
    """Return one row per face, with `true_bin` and `estimated_bin` as space-separated indices, one per seed."""
    bins = assign_age_groups(table, table["estimate"].to_numpy(), settings.age_groups)
    table = table.reset_index(drop=True)
    keys = table["key"].tolist()
    true_bin, estimated_bin = (_join_by_key(keys, indices) for indices in bins)
    return average_errors_per_face(table.assign(true_bin=true_bin, estimated_bin=estimated_bin))


def _join_by_key(keys: list[str], values: np.ndarray) -> list[str]:
    """Return, for each of `keys`, all of `values` under that key. pandas' `transform` is far slower."""
    texts_by_key = defaultdict(list)
    for key, value in zip(keys, values.tolist(), strict=True):
        texts_by_key[key].append(str(value))
    return [" ".join(texts_by_key[key]) for key in keys]


def _iter_errors_by_label(table: pd.DataFrame, label: str, seed: int) -> Iterator[dict[str, Any]]:
    table = table.dropna(subset="error_years")
    ages = table["age"].fillna((table["age_min"] + table["age_max"]) / 2)
    for value, subset in table.groupby(ages // BREAKDOWN_BIN_YEARS * BREAKDOWN_BIN_YEARS if label == "age" else label):
        scores = compute_mean_with_interval("mae", subset["error_years"].to_numpy(), subset["group"].to_numpy(), seed)
        yield {label: value, "n": len(subset)} | round_metrics(scores)
