"""Classifies the change of each headline score as better, worse or within noise, by a paired test on shared samples."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ...datasets.file_io import read_json
from ...datasets.hardware import PLATFORM_FILE
from ...schemas.methods.base import SEED_SD_SUFFIX, MetricSpec, get_nested_value
from ...schemas.methods.registry import get_method
from ...training.metrics import compute_macro_f_score, compute_pair_f_score, iter_bootstrap_weights
from ..method_results import load_sample_results
from .revision import Revision, list_compared_methods

PAIRED_RESAMPLE_COUNT = 400
# Rounding differs between platforms. That changes crops, features and every training step, which moves scores more than
# a seed does. This is the minimum standard deviation assumed between platforms, relative to the score's standard error.
MIN_PLATFORM_SD_RATIO = 0.5
MAX_SEED_SD_RATIO = 2  # Of the new revision's standard deviation between seeds to the old revision's.

WeightedScoreFunction = Callable[[np.ndarray], float]
"""Takes a weight for each sample, and returns the score."""


class ScoreDifference(NamedTuple):
    change: float
    margin_of_error: float
    """The half-width of the 95% confidence interval of `change`."""


class ScoreChange(Enum):
    """The verdicts, in the order in which `diff` lists them. The values are only displayed."""

    WORSE = "worse"
    LOST = "no longer scored"
    BETTER = "better"
    NOISE = "within noise"
    NEW = "new"
    INCOMPARABLE = "not comparable"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class ScoreComparison:
    method: str
    set_name: str
    metric: MetricSpec
    old: float | None
    new: float | None
    change: ScoreChange = ScoreChange.UNCHANGED
    detail: str = ""
    """Why the scores are not comparable."""
    shared_count: int | None = None
    difference: ScoreDifference | None = None
    has_seed_spread: bool = True

    @property
    def needs_acceptance(self) -> bool:
        """Whether the score is lost or incomparable, which could conceal a regression."""
        return self.change in (ScoreChange.LOST, ScoreChange.INCOMPARABLE)


def compute_paired_difference(
    statistic: str, old: pd.DataFrame, new: pd.DataFrame, seed_sds: Sequence[float | None], same_platform: bool = True
) -> ScoreDifference:
    """Return the change in `statistic` from `old` to `new`, and its margin of error from a paired group bootstrap.

    `old` and `new` must have the same samples in the same order, from at least two groups. `seed_sds` has each
    revision's standard deviation between seeds. For None, the bootstrap variance of that revision's score is used.
    """
    score_functions = [create_score_function(statistic, rows) for rows in (old, new)]
    groups = new["group"].to_numpy(str)
    old_score, new_score = (compute_score(np.ones(len(groups))) for compute_score in score_functions)
    bootstrap_scores = np.array(
        [
            [compute_score(weights) for compute_score in score_functions]
            for weights in iter_bootstrap_weights(groups, PAIRED_RESAMPLE_COUNT, 0)
        ]
    ).T
    group_count = len(set(groups))
    sampling_variance = np.var(bootstrap_scores[1] - bootstrap_scores[0]) * group_count / (group_count - 1)
    seed_variance = sum(
        np.var(scores) if sd is None else sd**2 for sd, scores in zip(seed_sds, bootstrap_scores, strict=True)
    )
    if not same_platform:
        seed_variance = max(seed_variance, MIN_PLATFORM_SD_RATIO**2 * np.var(bootstrap_scores, axis=1).sum())
    # Use Student's t: a percentile bootstrap interval is far too narrow with few groups.
    t_quantile = float(stdtrit(group_count - 1, 0.975))
    return ScoreDifference(new_score - old_score, t_quantile * math.sqrt(sampling_variance + seed_variance))


def create_score_function(statistic: str, rows: pd.DataFrame) -> WeightedScoreFunction:
    """Return a function that computes `statistic` from a weight for each of `rows`."""
    if statistic == "pair_f_score":
        return partial(compute_pair_f_score, *rows[["hits", "claimed", "real"]].to_numpy(float).T)
    if statistic == "age_f_score":  # Each cell has one age bin per seed, separated by spaces.
        true_bins, estimated_bins = (
            np.array(" ".join(rows[name]).split(), int) for name in ("true_bin", "estimated_bin")
        )
        row_indices = np.repeat(np.arange(len(rows)), rows["true_bin"].str.count(" ") + 1)
        return lambda weights: compute_macro_f_score(true_bins, estimated_bins, weights[row_indices])
    values = rows[statistic].to_numpy(float)
    return lambda weights: float((values * weights).sum() / weights.sum())


def compare_scores(old: Revision, new: Revision, relabeled_keys: Collection[str]) -> Iterator[ScoreComparison]:
    """Yield a comparison for each metric and test set of either revision, excluding samples in `relabeled_keys`."""
    for method in map(get_method, list_compared_methods(old, new)):
        old_sets = old.load_test_set_scores(method.name)
        new_sets = new.load_test_set_scores(method.name)
        for set_name in new_sets | old_sets:
            for metric in method.metrics:
                values = [get_nested_value(sets.get(set_name, {}), metric.name) for sets in (old_sets, new_sets)]
                if values != [None, None]:
                    yield _classify_change(
                        ScoreComparison(method.name, set_name, metric, *values), old, new, relabeled_keys
                    )


def _classify_change(
    score: ScoreComparison, old: Revision, new: Revision, relabeled_keys: Collection[str]
) -> ScoreComparison:
    if score.old is None or score.new is None:
        return replace(score, change=ScoreChange.NEW if score.old is None else ScoreChange.LOST)
    old_rows, new_rows = _select_shared_rows(score, old, new, relabeled_keys)
    if len(new_rows) and old_rows.drop(columns="group").equals(new_rows.drop(columns="group")):
        return replace(score, shared_count=len(new_rows))
    new_protocol = _get_protocol(score, new)
    for name, value in _get_protocol(score, old).items():
        if value != new_protocol[name]:
            return replace(score, change=ScoreChange.INCOMPARABLE, detail=f"{name} changed")
    score = replace(score, shared_count=len(new_rows))
    if len(set(new_rows["group"])) < 2:
        return replace(score, change=ScoreChange.INCOMPARABLE, detail="fewer than 2 shared groups")
    measured_sds = [sd for sd in (_get_seed_sd(score, old), _get_seed_sd(score, new)) if sd is not None]
    seed_sds = [None, None]
    if measured_sds:
        # Cap the new value: a broken model varies widely between seeds, which would hide its regression.
        seed_sds = [measured_sds[0], min(measured_sds[-1], MAX_SEED_SD_RATIO * measured_sds[0])]
    platforms = [
        read_json(revision.workspace.get_detail_directory(score.method) / PLATFORM_FILE) for revision in (old, new)
    ]
    difference = compute_paired_difference(
        score.metric.statistic, old_rows, new_rows, seed_sds, same_platform=platforms[0] == platforms[1]
    )
    change = ScoreChange.NOISE
    if abs(difference.change) > difference.margin_of_error:
        change = ScoreChange.BETTER if (difference.change > 0) == score.metric.higher_is_better else ScoreChange.WORSE
    return replace(score, change=change, difference=difference, has_seed_spread=bool(measured_sds))


def _select_shared_rows(
    score: ScoreComparison, old: Revision, new: Revision, relabeled_keys: Collection[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both revisions' results for the samples that have the same label and, for pair counts, the same pairs."""
    old_rows, new_rows = (_load_rows(score, revision) for revision in (old, new))
    keys = old_rows.index.intersection(new_rows.index).difference(list(relabeled_keys))
    if "real" in new_rows and len(keys):
        keys = keys[old_rows.loc[keys, "real"].to_numpy() == new_rows.loc[keys, "real"].to_numpy()]
    return old_rows.loc[keys], new_rows.loc[keys]


def _load_rows(score: ScoreComparison, revision: Revision) -> pd.DataFrame:
    with revision.translate_read_errors(revision.workspace.get_detail_directory(score.method) / score.metric.file):
        return load_sample_results(revision.workspace, score.method, score.set_name, score.metric)


def _get_protocol(score: ScoreComparison, revision: Revision) -> dict[str, Any]:
    """Return, by name, the values that `score` depends on other than the model and the sample."""
    metric = score.metric
    protocol = {name: get_nested_value(revision.params, name) for name in metric.protocol_params}
    if metric.needs_same_test_set:
        set_scores = revision.load_test_set_scores(score.method)[score.set_name]
        protocol["test_fingerprint"] = set_scores.get("test_fingerprint")
    if metric.measured_by:
        path = f"models/{metric.measured_by}"
        dependencies = revision.locked_stages.get(f"evaluate-{score.method}", {}).get("deps", ())
        protocol[path] = [entry.get("md5") for entry in dependencies if entry["path"] == path]
    return protocol


def _get_seed_sd(score: ScoreComparison, revision: Revision) -> float | None:
    """Return the standard deviation between seeds, from evaluation or else from the study."""
    key = score.metric.name + SEED_SD_SUFFIX
    seed_sd = get_nested_value(revision.load_test_set_scores(score.method)[score.set_name], key)
    if seed_sd is None:
        return read_json(revision.workspace.get_study_path(f"{score.method}-seeds")).get(score.set_name, {}).get(key)
    return seed_sd
